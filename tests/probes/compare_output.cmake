# Fails unless PROGRAM, on the driver in DRIVER_DIR, prints exactly the file EXPECTED.
set(ENV{LD_LIBRARY_PATH} "${DRIVER_DIR}:$ENV{LD_LIBRARY_PATH}")
execute_process(COMMAND ${PROGRAM} OUTPUT_VARIABLE actual COMMAND_ERROR_IS_FATAL ANY)
file(READ ${EXPECTED} expected)
if(NOT actual STREQUAL expected)
  message(NOTICE "${actual}")
  message(FATAL_ERROR "The output above differs from ${EXPECTED}")
endif()
