# The fuzz target is linked here only so that it keeps compiling.
holdfast_test(trace reader_test.cpp reader_fuzzer.cpp tool_test.cpp)
target_link_libraries(holdfast_trace_test PRIVATE holdfast_trace_reader)
target_compile_definitions(holdfast_trace_test PRIVATE
  HOLDFAST_TRACE_TOOL="$<TARGET_FILE:holdfast-trace>"
  HOLDFAST_TRACE_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
add_dependencies(holdfast_trace_test holdfast-trace)

find_program(HOLDFAST_BROWSER NAMES chromium chromium-browser google-chrome)
add_test(NAME browser.trace_page
         COMMAND ${CMAKE_COMMAND} -DTOOL=$<TARGET_FILE:holdfast-trace> -DBROWSER=${HOLDFAST_BROWSER}
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/in_browser.cmake)
set_tests_properties(browser.trace_page PROPERTIES
  LABELS browser SKIP_REGULAR_EXPRESSION "Skipped: neither")
