foreach(run RANGE 1 ${RUNS})
  execute_process(COMMAND ${CMAKE_COMMAND} -E env HOLDFAST_SIM_SEED=${run} ${PROGRAM}
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output TIMEOUT 30)
  if(NOT status EQUAL 0 OR NOT output STREQUAL "")
    message(FATAL_ERROR "Run ${run} ended with ${status}:\n${output}")
  endif()
endforeach()
