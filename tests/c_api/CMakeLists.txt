enable_language(C)

holdfast_test(c_api resource_test.cpp default_test.cpp paging_test.cpp trace_test.cpp)
target_include_directories(holdfast_c_api_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(holdfast_c_api_test PROPERTIES UNITY_BUILD ON)
holdfast_link_c(holdfast_c_api_test)

# This program does not link libholdfast: only its plug-ins do.
holdfast_test(plugins plugins_test.cpp)
foreach(name IN ITEMS FIRST SECOND)
  string(TOLOWER holdfast_${name}_plugin plugin)
  add_library(${plugin} MODULE plugin.c)
  set_target_properties(${plugin} PROPERTIES C_VISIBILITY_PRESET hidden C_STANDARD 99
                                             C_EXTENSIONS OFF)
  target_compile_options(${plugin} PRIVATE -Wall -Wextra -Wpedantic -Wstrict-prototypes)
  target_link_libraries(${plugin} PRIVATE holdfast::c)
  target_compile_definitions(holdfast_plugins_test PRIVATE ${name}_PLUGIN="$<TARGET_FILE:${plugin}>")
  add_dependencies(holdfast_plugins_test ${plugin})
endforeach()
