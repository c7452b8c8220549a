# Adds RMM and PyTorch to holdfast-benchmarks where they are found. Their own CMake packages are
# not used: both need nvcc, and PyTorch's links all of libtorch.
include(${PROJECT_SOURCE_DIR}/cmake/ecosystem.cmake)

# Compiles contenders/<name>.cpp, and it alone, with the peer's headers.
function(holdfast_add_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES")
  foreach(needed IN LISTS arg_INCLUDES arg_LIBRARIES cudart_library)
    if(NOT needed)
      message(STATUS "Benchmarks: without ${name}; see HOLDFAST_PEER_PATH")
      return()
    endif()
  endforeach()
  message(STATUS "Benchmarks: with ${name}")

  set(target holdfast-benchmarks-${name})
  add_library(${target} OBJECT contenders/${name}.cpp)
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${arg_INCLUDES})
  target_link_libraries(${target} PRIVATE holdfast::cuda_headers benchmark::benchmark)
  holdfast_warnings(${target})

  string(TOUPPER ${name} upper)
  set_property(SOURCE main.cpp APPEND PROPERTY COMPILE_DEFINITIONS BENCH_WITH_${upper})
  target_link_libraries(holdfast-benchmarks PRIVATE ${target} ${arg_LIBRARIES} ${cudart_library})
endfunction()

holdfast_add_peer(rmm
  INCLUDES ${rmm_include} ${rmm_include}/rapids ${rapids_logger_include}
  LIBRARIES ${rmm_library} ${rapids_logger_library})

holdfast_find_library(c10 torch c10/core/AllocatorConfig.h)
holdfast_find_library(c10_cuda torch c10/cuda/CUDACachingAllocator.h)
holdfast_add_peer(torch INCLUDES ${c10_cuda_include} LIBRARIES ${c10_cuda_library} ${c10_library})

# The backend is compiled as the Python package does it: as one file, with -O2.
if(TARGET holdfast-benchmarks-torch AND HOLDFAST_BUILD_C_API)
  file(GLOB backend_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/torch/backend_*.cpp)
  list(APPEND backend_sources contenders/torch_backend.cpp)
  set(target holdfast-benchmarks-backend)
  add_library(${target} OBJECT ${backend_sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${c10_cuda_include})
  target_link_libraries(${target} PRIVATE holdfast::holdfast)
  holdfast_warnings(${target})
  target_compile_definitions(holdfast-benchmarks-torch PRIVATE BENCH_WITH_TORCH_BACKEND)
  target_link_libraries(holdfast-benchmarks PRIVATE ${target})
endif()

# librmm finds its logger only if the program has loaded it. The peers' other undefined symbols
# are the loader's business.
target_link_options(holdfast-benchmarks PRIVATE LINKER:--no-as-needed,--allow-shlib-undefined)
