holdfast_test(failures SIM_ONLY failures_test.cpp page_failures_test.cpp failing_new.cpp)
holdfast_test(process process_test.cpp)

add_executable(holdfast_exit_program exit_program.cpp)
target_link_libraries(holdfast_exit_program PRIVATE holdfast::holdfast)
holdfast_warnings(holdfast_exit_program)

set(repeat ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:holdfast_exit_program>)
set(script -P ${CMAKE_CURRENT_SOURCE_DIR}/exits_silently.cmake)
add_test(NAME sim.exits_silently COMMAND ${HOLDFAST_ON_SIM} ${repeat} -DRUNS=200 ${script})
set_tests_properties(sim.exits_silently PROPERTIES TIMEOUT 300 LABELS sim)
if(HOLDFAST_HAS_GPU)
  add_test(NAME gpu.exits_silently COMMAND ${repeat} -DRUNS=10 ${script})
  set_tests_properties(gpu.exits_silently PROPERTIES TIMEOUT 120 LABELS gpu RESOURCE_LOCK gpu)
else()
  # The program starts without a driver, and its first use gives an error that it can catch.
  add_test(NAME no_driver COMMAND holdfast_exit_program)
  set_tests_properties(no_driver PROPERTIES TIMEOUT 60
    PASS_REGULAR_EXPRESSION "caught holdfast: (cannot load.*Install the NVIDIA driver|cuInit)")
endif()
