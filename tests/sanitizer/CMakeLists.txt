holdfast_test(observer observer_test.cpp)

include(CheckIncludeFileCXX)
set(CMAKE_REQUIRED_INCLUDES ${HOLDFAST_CUDA_INCLUDE_DIR})
check_include_file_cxx(nvtx3/nvToolsExtMem.h HOLDFAST_HAS_NVTX_MEMORY)
if(NOT HOLDFAST_HAS_NVTX_MEMORY)
  return()
endif()

add_executable(holdfast_sanitized_program sanitized_program.cpp)
target_link_libraries(holdfast_sanitized_program PRIVATE holdfast_test_support)
holdfast_link_driver(holdfast_sanitized_program)
holdfast_warnings(holdfast_sanitized_program)

function(holdfast_sanitizer_test case expected)
  add_test(NAME gpu.sanitizer.${case}
    COMMAND ${HOLDFAST_COMPUTE_SANITIZER} --nvtx yes --report-api-errors no
            $<TARGET_FILE:holdfast_sanitized_program> --gtest_filter=*.${case})
  set_tests_properties(gpu.sanitizer.${case} PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}" TIMEOUT 120 LABELS gpu RESOURCE_LOCK gpu)
  if(NOT HOLDFAST_HAS_GPU OR NOT HOLDFAST_COMPUTE_SANITIZER)
    set_tests_properties(gpu.sanitizer.${case} PROPERTIES DISABLED ON)
  endif()
endfunction()
holdfast_sanitizer_test(Correct "PASSED.*ERROR SUMMARY: 0 errors")
holdfast_sanitizer_test(OneByteOverrun "Invalid __(global|generic)__ write of size 4")
holdfast_sanitizer_test(UseAfterFree "Invalid __(global|generic)__ write of size 4")
