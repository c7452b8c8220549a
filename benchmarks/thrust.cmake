# Adds the Thrust workloads, if HOLDFAST_WITH_NVCC is on.
if(NOT HOLDFAST_WITH_NVCC)
  message(STATUS "Benchmarks: without Thrust, which needs HOLDFAST_WITH_NVCC")
  return()
endif()

function(holdfast_add_thrust name source)
  set(target holdfast-benchmarks-${name})
  add_library(${target} OBJECT ${source})
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY None)
  holdfast_use_thrust(${target})
  target_link_libraries(holdfast-benchmarks PRIVATE ${target} ${cudart_library})
endfunction()

holdfast_add_thrust(query workloads/query.cu holdfast::cuda_headers)
add_compile_definitions(BENCH_WITH_QUERIES)

# RMM's own policy needs a newer Thrust than CUDA 13.0 has: see HOLDFAST_CCCL_INCLUDE_DIR.
file(STRINGS ${HOLDFAST_CCCL_INCLUDE_DIR}/cuda/std/__cccl/version.h cccl_version
     REGEX "define CCCL_VERSION [0-9]")
string(REGEX MATCH "[0-9]+" cccl_version "${cccl_version}")
if(cccl_version LESS 3003000 OR NOT TARGET ecosystem::rmm)
  message(STATUS "Benchmarks: without Thrust's policies, which need RMM and CCCL 3.3 or later")
  return()
endif()
holdfast_add_thrust(thrust contenders/thrust.cu holdfast::compiled ecosystem::rmm)
set_property(SOURCE main.cpp APPEND PROPERTY COMPILE_DEFINITIONS BENCH_WITH_THRUST)
