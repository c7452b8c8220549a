holdfast_test(core
  arena_test.cpp capture_safety_test.cpp contract_test.cpp copy_node_test.cpp driver_test.cpp
  graph_memory_test.cpp graph_test.cpp managed_test.cpp placement_test.cpp pool_test.cpp
  pressure_test.cpp scratch_test.cpp two_devices_test.cpp per_thread_stream.cpp)
# One translation unit compiles the library once.
set_target_properties(holdfast_core_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)

set_source_files_properties(per_thread_stream.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDA_API_PER_THREAD_DEFAULT_STREAM)
