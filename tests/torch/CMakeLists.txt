# The PyTorch backend with PyTorch's own libc10_cuda, on the simulated driver.
set(HOLDFAST_TORCH_DIRS "" CACHE STRING
    "The `torch` folders, oldest first, of the releases to test the PyTorch backend with")
include(${PROJECT_SOURCE_DIR}/cmake/ecosystem.cmake)

if(NOT HOLDFAST_TORCH_DIRS OR NOT HOLDFAST_BUILD_C_API OR NOT TARGET ecosystem::cudart)
  holdfast_missing_test(torch "it needs HOLDFAST_TORCH_DIRS, the C ABI and the CUDA runtime")
  return()
endif()

add_library(holdfast_sim_runtime OBJECT runtime.cpp)
target_link_libraries(holdfast_sim_runtime PUBLIC holdfast::cuda_headers ecosystem::cudart)
holdfast_warnings(holdfast_sim_runtime)

file(GLOB backend_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/torch/backend_*.cpp)
list(GET HOLDFAST_TORCH_DIRS -1 newest)

foreach(folder IN LISTS HOLDFAST_TORCH_DIRS)
  file(STRINGS ${folder}/version.py release REGEX "^__version__")
  string(REGEX REPLACE "[^0-9]*([0-9]+)\\.([0-9]+).*" "torch_\\1_\\2" release "${release}")

  holdfast_test(${release} SIM_ONLY ${backend_sources} chosen_test.cpp devices_test.cpp
                figures_test.cpp native_test.cpp pools_test.cpp releases_test.cpp snapshot_test.cpp)
  set(program holdfast_${release}_test)
  # The exports let the program's runtime functions take the place of libcudart's.
  set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                              ENABLE_EXPORTS ON)
  target_compile_definitions(${program} PRIVATE TORCH_SUITE=${release})
  target_link_libraries(${program} PRIVATE holdfast_sim_runtime ${folder}/lib/libc10_cuda.so
                                           ${folder}/lib/libc10.so)
  target_link_options(${program} PRIVATE LINKER:-rpath,${folder}/lib)
  holdfast_link_c(${program})

  # The pinned backend cannot run without libtorch_cpu, so it is only compiled.
  set(installer holdfast_${release}_install)
  add_library(${installer} OBJECT ${PROJECT_SOURCE_DIR}/src/torch/install.cpp)
  target_link_libraries(${installer} PRIVATE holdfast::holdfast)
  holdfast_warnings(${installer})

  foreach(target IN ITEMS ${program} ${installer})
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_include_directories(${target} SYSTEM PRIVATE ${folder}/include)
    # The newest release has all of the code, so the linter needs no other.
    if(NOT folder STREQUAL newest)
      set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    endif()
  endforeach()
endforeach()
