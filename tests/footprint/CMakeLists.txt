set(benchmarks ${PROJECT_SOURCE_DIR}/benchmarks)
holdfast_test(footprint SIM_ONLY
  families_test.cpp
  ${benchmarks}/footprint/arenas.cpp
  ${benchmarks}/footprint/families.cpp
  ${benchmarks}/footprint/player.cpp
  ${benchmarks}/harness/gpu.cpp)
target_include_directories(holdfast_footprint_test PRIVATE ${benchmarks})
