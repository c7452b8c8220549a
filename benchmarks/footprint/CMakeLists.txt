holdfast_dependency(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)

add_executable(holdfast-footprint
  arenas.cpp
  driver_pool.cpp
  families.cpp
  main.cpp
  player.cpp
  ../harness/gpu.cpp
  ../harness/trace.cpp)
target_include_directories(holdfast-footprint PRIVATE ..)
target_link_libraries(holdfast-footprint PRIVATE holdfast::holdfast CLI11::CLI11)
holdfast_warnings(holdfast-footprint)

# peers.cmake has looked for PyTorch.
if(TARGET holdfast-benchmarks-torch)
  target_sources(holdfast-footprint PRIVATE torch.cpp)
  target_compile_definitions(holdfast-footprint PRIVATE BENCH_WITH_TORCH)
  target_include_directories(holdfast-footprint SYSTEM PRIVATE ${c10_cuda_include})
  target_link_libraries(holdfast-footprint PRIVATE
    ${c10_cuda_library} ${c10_library} ${cudart_library})
  target_link_options(holdfast-footprint PRIVATE LINKER:--no-as-needed,--allow-shlib-undefined)
endif()
