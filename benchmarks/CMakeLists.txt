set(BENCHMARK_ENABLE_TESTING OFF)
set(BENCHMARK_ENABLE_INSTALL OFF)
holdfast_dependency(benchmark https://github.com/google/benchmark/archive/refs/tags/v1.9.1.tar.gz)

add_executable(holdfast-benchmarks
  main.cpp
  contenders/driver.cpp
  contenders/holdfast.cpp
  harness/gpu.cpp
  harness/suite.cpp
  harness/timing.cpp
  harness/trace.cpp
  workloads/graphs.cpp)
set_target_properties(holdfast-benchmarks PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(harness/gpu.cpp harness/suite.cpp harness/timing.cpp harness/trace.cpp
  PROPERTIES UNITY_GROUP harness)
target_include_directories(holdfast-benchmarks PRIVATE .)
target_link_libraries(holdfast-benchmarks PRIVATE holdfast::compiled benchmark::benchmark)
holdfast_warnings(holdfast-benchmarks)

if(HOLDFAST_BUILD_C_API)
  target_sources(holdfast-benchmarks PRIVATE contenders/c_api.cpp)
  target_link_libraries(holdfast-benchmarks PRIVATE holdfast::c)
  target_compile_definitions(holdfast-benchmarks PRIVATE BENCH_WITH_C_API)
endif()

include(peers.cmake)
include(thrust.cmake)
add_subdirectory(footprint)

find_program(HOLDFAST_XZ xz)
if(HOLDFAST_XZ)
  set(unpack "${HOLDFAST_XZ}" --decompress --stdout)
else()
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(unpack "${Python3_EXECUTABLE}" -c
      "import lzma, sys\\; sys.stdout.buffer.write(lzma.open(sys.argv[1]).read())")
endif()

set(trace_dir "${CMAKE_CURRENT_BINARY_DIR}/traces")
file(MAKE_DIRECTORY "${trace_dir}")
file(GLOB packed_traces CONFIGURE_DEPENDS traces/*.csv.xz)
foreach(packed IN LISTS packed_traces)
  cmake_path(GET packed STEM LAST_ONLY name)
  add_custom_command(OUTPUT "${trace_dir}/${name}" DEPENDS "${packed}"
                     COMMAND ${unpack} "${packed}" > "${trace_dir}/${name}" VERBATIM)
  target_sources(holdfast-benchmarks PRIVATE "${trace_dir}/${name}")
endforeach()
# The program finds the traces beside itself, so no generator may put it in a further folder.
set_target_properties(holdfast-benchmarks PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_BINARY_DIR}>)
