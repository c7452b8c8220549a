holdfast_test(framework device_memory_test.cpp)
target_include_directories(holdfast_framework_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
holdfast_link_c(holdfast_framework_test)

holdfast_test(page_sharing page_sharing_test.cpp
  ${PROJECT_SOURCE_DIR}/src/framework/page_import.cpp
  ${PROJECT_SOURCE_DIR}/src/framework/page_server.cpp)
target_include_directories(holdfast_page_sharing_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(holdfast_page_sharing_test PROPERTIES UNITY_BUILD ON)
