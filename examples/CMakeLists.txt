# holdfast_example(<name> <source>) builds an example, and runs it as a test on the best driver.
function(holdfast_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE holdfast::holdfast)
  holdfast_link_driver(${name})
  holdfast_warnings(${name})
  add_test(NAME example.${name} COMMAND ${HOLDFAST_ON_BEST} $<TARGET_FILE:${name}>)
  set_tests_properties(example.${name} PROPERTIES TIMEOUT 60 LABELS example)
endfunction()

holdfast_example(quick_start quick_start.cpp)
add_custom_target(demo COMMAND ${HOLDFAST_ON_BEST} $<TARGET_FILE:quick_start> USES_TERMINAL)
add_dependencies(demo quick_start)
