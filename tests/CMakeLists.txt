set(INSTALL_GTEST OFF)
holdfast_dependency(GTest
  https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
include(GoogleTest)
find_program(HOLDFAST_COMPUTE_SANITIZER compute-sanitizer HINTS ${HOLDFAST_CUDA_INCLUDE_DIR}/../bin)

add_library(holdfast_test_support STATIC support/support.cpp support/kernels.cpp)
target_include_directories(holdfast_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(holdfast_test_support PUBLIC holdfast::holdfast GTest::gtest_main)
holdfast_warnings(holdfast_test_support)

# holdfast_test(<name> [SIM_ONLY] <sources>...) builds holdfast_<name>_test. Each case
# runs on the simulated driver as sim.<case>; where there is a GPU, all run again as gpu.<name>.
function(holdfast_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SIM_ONLY" "" "")
  set(target holdfast_${name}_test)
  add_executable(${target} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${target} PRIVATE holdfast_test_support)
  holdfast_link_driver(${target})
  holdfast_warnings(${target})
  set_target_properties(${target} PROPERTIES CROSSCOMPILING_EMULATOR "${HOLDFAST_ON_SIM}")
  gtest_discover_tests(${target} TEST_PREFIX sim. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 120 LABELS sim.${name})
  if(HOLDFAST_HAS_GPU AND NOT arg_SIM_ONLY)
    add_test(NAME gpu.${name} COMMAND $<TARGET_FILE:${target}>)
    set_tests_properties(gpu.${name} PROPERTIES TIMEOUT 240 LABELS gpu RESOURCE_LOCK gpu)
  endif()
endfunction()

foreach(part IN ITEMS probes structure core model faults sanitizer container adaptor interop)
  add_subdirectory(${part})
endforeach()
if(HOLDFAST_BUILD_TOOLS)
  add_subdirectory(trace)
endif()
if(HOLDFAST_BUILD_C_API)
  add_subdirectory(c_api)
endif()
