# Defines holdfast::cuda_headers: cuda.h and what dlopen and std::thread need. FindCUDAToolkit is
# not used because it fails without nvcc and the CUDA runtime, and holdfast needs neither.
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

find_package(Threads REQUIRED)
add_library(holdfast::cuda_headers INTERFACE IMPORTED GLOBAL)
target_include_directories(holdfast::cuda_headers INTERFACE "${HOLDFAST_CUDA_INCLUDE_DIR}")
target_link_libraries(holdfast::cuda_headers INTERFACE ${CMAKE_THREAD_LIBS_INIT} ${CMAKE_DL_LIBS})
