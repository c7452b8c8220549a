set(sources
  arena_test.cpp bound_test.cpp capture_safety_test.cpp contract_test.cpp copy_node_test.cpp
  driver_test.cpp graph_memory_test.cpp graph_test.cpp limit_test.cpp managed_test.cpp
  misuse_test.cpp placement_test.cpp pool_test.cpp pressure_test.cpp scaling_test.cpp
  callback_test.cpp capture_footprint_test.cpp graph_owner_test.cpp kernel_node_test.cpp
  growth_test.cpp ageing_test.cpp pause_test.cpp stitch_test.cpp sharing_test.cpp scratch_test.cpp two_devices_test.cpp per_thread_stream.cpp)
set_source_files_properties(per_thread_stream.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDA_API_PER_THREAD_DEFAULT_STREAM)

holdfast_test(core ${sources})
# Fewer translation units compile the library fewer times.
set_target_properties(holdfast_core_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)

if(NOT HOLDFAST_HAS_GPU)
  return()
endif()

# Tests that start processes, fill the device, or only repeat a step many times.
set(lengthy "FirstTouch*:Negative*:*ShortLived*:*Thousand*:*FullDevice*:*Pacing*:*OnDemand*:*DevicesEnd*:*DeviceLoses")

# The suite as `nvcc --default-stream per-thread` compiles it. That needs the real driver's symbols.
find_library(HOLDFAST_DRIVER_STUB cuda HINTS ${HOLDFAST_CUDA_INCLUDE_DIR}/..
             PATH_SUFFIXES lib64/stubs lib/stubs)
if(HOLDFAST_DRIVER_STUB)
  add_executable(holdfast_per_thread_test ${sources} ../support/support.cpp ../support/kernels.cpp)
  target_compile_definitions(holdfast_per_thread_test PRIVATE CUDA_API_PER_THREAD_DEFAULT_STREAM)
  target_include_directories(holdfast_per_thread_test PRIVATE ..)
  target_link_libraries(holdfast_per_thread_test PRIVATE
    holdfast::holdfast GTest::gtest_main ${HOLDFAST_DRIVER_STUB})
  set_target_properties(holdfast_per_thread_test PROPERTIES SKIP_BUILD_RPATH ON)
  add_test(NAME gpu.per_thread COMMAND holdfast_per_thread_test --gtest_filter=-${lengthy})
  set_tests_properties(gpu.per_thread PROPERTIES TIMEOUT 240 LABELS gpu RESOURCE_LOCK gpu)
endif()

# The sanitizer waits for a stream's work when the stream is destroyed, so nothing may stall it then.
set(stalled "*DeadStreamsHandle*:*PerThreadStreams*:*DuringALaunch*:*RunningLaunches*:*DestroyedStreams*"
            "*StayInTurn*" "*WaitsForTheLaunch*" "*WorkBeforeTheCapture*" "*OfBothStreams*" "Neighbours.*" "*BehindARunningLaunch*" "*DuringARequest*")
list(JOIN stalled : stalled)
if(HOLDFAST_COMPUTE_SANITIZER)
  add_test(NAME gpu.memcheck
    COMMAND ${HOLDFAST_COMPUTE_SANITIZER} --report-api-errors no --error-exitcode 1
            $<TARGET_FILE:holdfast_core_test> --gtest_filter=-${lengthy}:${stalled})
  set_tests_properties(gpu.memcheck PROPERTIES TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)
endif()
