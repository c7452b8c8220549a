# The simulator must answer the probe as the hardware did.
add_executable(holdfast_capture_matrix capture_matrix.cpp)
holdfast_link_driver(holdfast_capture_matrix)
holdfast_warnings(holdfast_capture_matrix)

add_test(NAME sim.capture_matrix
  COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:holdfast_capture_matrix>
          -DDRIVER_DIR=${HOLDFAST_SIM_DIR}
          -DEXPECTED=${CMAKE_CURRENT_SOURCE_DIR}/capture_matrix.h100.txt
          -P ${CMAKE_CURRENT_SOURCE_DIR}/compare_output.cmake)
set_tests_properties(sim.capture_matrix PROPERTIES TIMEOUT 120)
