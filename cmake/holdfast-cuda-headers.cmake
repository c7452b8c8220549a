# Defines holdfast::cuda_headers: cuda.h, C++20, and what dlopen and std::thread need.
# FindCUDAToolkit is not used because it fails without nvcc and the CUDA runtime, and holdfast needs
# neither. FindThreads fails in a project that has only CUDA.
if(TARGET holdfast::cuda_headers)
  return()
endif()

find_program(HOLDFAST_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH
             ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(HOLDFAST_NVCC)
  file(REAL_PATH "${HOLDFAST_NVCC}" holdfast_toolkit)
  cmake_path(GET holdfast_toolkit PARENT_PATH holdfast_toolkit)
  cmake_path(GET holdfast_toolkit PARENT_PATH holdfast_toolkit)
endif()
find_path(HOLDFAST_CUDA_INCLUDE_DIR cuda.h
  HINTS ${CUDAToolkit_ROOT} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUDAToolkit_INCLUDE_DIRS}
        ENV CUDAToolkit_ROOT ENV CUDA_PATH ENV CUDA_HOME ${holdfast_toolkit}
  PATHS /usr/local/cuda
  PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include
  DOC "The folder that holds cuda.h")
if(NOT HOLDFAST_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "holdfast needs cuda.h from CUDA 12.6 or later. Install the CUDA toolkit, "
                      "or set HOLDFAST_CUDA_INCLUDE_DIR to the folder that holds cuda.h.")
endif()

add_library(holdfast::cuda_headers INTERFACE IMPORTED GLOBAL)
target_include_directories(holdfast::cuda_headers INTERFACE "${HOLDFAST_CUDA_INCLUDE_DIR}")
target_link_libraries(holdfast::cuda_headers INTERFACE pthread ${CMAKE_DL_LIBS})

# Asking for a language that the consumer has not enabled is an error.
target_compile_features(holdfast::cuda_headers INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which first knows that nvcc has C++20
  target_compile_options(holdfast::cuda_headers INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
else()
  target_compile_features(holdfast::cuda_headers INTERFACE
    $<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_20>)
endif()
