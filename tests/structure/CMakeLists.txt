add_test(NAME structure.layers
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/include/holdfast
          -P ${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake)
