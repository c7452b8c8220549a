# Adds the Thrust workloads, if HOLDFAST_WITH_NVCC is on. RMM, their other contender, ships no
# Thrust and needs a newer one than CUDA 13.0 has: see HOLDFAST_CCCL_INCLUDE_DIR.
if(NOT HOLDFAST_WITH_NVCC OR NOT TARGET ecosystem::rmm)
  message(STATUS "Benchmarks: without Thrust, which needs HOLDFAST_WITH_NVCC and RMM")
  return()
endif()
file(STRINGS ${HOLDFAST_CCCL_INCLUDE_DIR}/cuda/std/__cccl/version.h cccl_version
     REGEX "define CCCL_VERSION [0-9]")
string(REGEX MATCH "[0-9]+" cccl_version "${cccl_version}")
if(cccl_version LESS 3003000)
  message(STATUS "Benchmarks: without Thrust, since RMM needs CCCL 3.3 or later")
  return()
endif()

add_library(holdfast-benchmarks-thrust OBJECT contenders/thrust.cu)
target_include_directories(holdfast-benchmarks-thrust PRIVATE .)
target_link_libraries(holdfast-benchmarks-thrust PRIVATE holdfast::holdfast ecosystem::rmm)
set_target_properties(holdfast-benchmarks-thrust PROPERTIES CUDA_RUNTIME_LIBRARY None)
holdfast_use_thrust(holdfast-benchmarks-thrust)
target_link_libraries(holdfast-benchmarks PRIVATE holdfast-benchmarks-thrust)
set_property(SOURCE main.cpp APPEND PROPERTY COMPILE_DEFINITIONS BENCH_WITH_THRUST)
