# Finds the libraries that the tests, examples and benchmarks of interop/ use. Each becomes a target
# if it is there: ecosystem::cccl, ecosystem::cudart, ecosystem::nccl and ecosystem::rmm.
option(HOLDFAST_WITH_NVCC "Build the programs that launch Thrust and CUB kernels" OFF)
option(HOLDFAST_REQUIRE_ECOSYSTEM "Fail, rather than skip, without CCCL, NCCL or RMM" OFF)
set(HOLDFAST_PEER_PATH "" CACHE STRING
    "Folders that hold librmm, rapids_logger or torch: site-packages, or install prefixes")

cmake_path(GET HOLDFAST_CUDA_INCLUDE_DIR PARENT_PATH ecosystem_toolkit)
find_path(HOLDFAST_CCCL_INCLUDE_DIR thrust/version.h
  HINTS ${HOLDFAST_CUDA_INCLUDE_DIR}/cccl ${HOLDFAST_CUDA_INCLUDE_DIR}
  DOC "The folder that holds cub, cuda and thrust; by default the toolkit's")

# Sets <name>_include and <name>_library, from the toolkit or a package in HOLDFAST_PEER_PATH.
function(holdfast_find_library name package header)
  set(where HINTS ${HOLDFAST_PEER_PATH} ${ecosystem_toolkit} NO_CACHE)
  find_path(found_include ${header} ${where} PATH_SUFFIXES ${package}/include include)
  find_library(found_library NAMES ${name} ${ARGN} ${where}
               PATH_SUFFIXES ${package}/lib64 ${package}/lib lib64 lib)
  set(${name}_include "${found_include}" PARENT_SCOPE)
  set(${name}_library "${found_library}" PARENT_SCOPE)
endfunction()

function(holdfast_import name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES")
  foreach(needed IN LISTS arg_INCLUDES arg_LIBRARIES)
    if(needed AND NOT needed MATCHES "-NOTFOUND")
      continue()
    elseif(HOLDFAST_REQUIRE_ECOSYSTEM)
      message(FATAL_ERROR "HOLDFAST_REQUIRE_ECOSYSTEM is on, and ${name} was not found")
    endif()
    return()
  endforeach()
  add_library(ecosystem::${name} INTERFACE IMPORTED)
  target_include_directories(ecosystem::${name} INTERFACE ${arg_INCLUDES})
  # librmm finds its logger only if the program has loaded it, hence --no-as-needed. Programs that
  # link the driver get no RPATH from CMake.
  foreach(library IN LISTS arg_LIBRARIES)
    cmake_path(GET library PARENT_PATH folder)
    target_link_libraries(ecosystem::${name} INTERFACE ${library})
    target_link_options(ecosystem::${name} INTERFACE LINKER:--no-as-needed,-rpath,${folder})
  endforeach()
endfunction()

holdfast_find_library(cudart nvidia/cu13 cuda_runtime_api.h libcudart.so.13 libcudart.so.12)
holdfast_find_library(nccl nvidia/nccl nccl.h libnccl.so.2)
holdfast_find_library(rmm librmm rmm/mr/pool_memory_resource.hpp)
holdfast_find_library(rapids_logger rapids_logger rapids_logger/logger.hpp)

holdfast_import(cudart INCLUDES ${cudart_include} LIBRARIES ${cudart_library})
holdfast_import(cccl INCLUDES ${HOLDFAST_CCCL_INCLUDE_DIR} ${cudart_include}
                LIBRARIES ${cudart_library})
holdfast_import(nccl INCLUDES ${nccl_include} ${cudart_include}
                LIBRARIES ${nccl_library} ${cudart_library})
# RMM brings the part of CCCL that it needs, which is newer than the toolkit's.
holdfast_import(rmm
  INCLUDES ${rmm_include} ${rmm_include}/rapids ${rapids_logger_include} ${cudart_include}
  LIBRARIES ${rmm_library} ${rapids_logger_library} ${cudart_library})

if(HOLDFAST_WITH_NVCC)
  if(NOT HOLDFAST_NVCC OR NOT TARGET ecosystem::cccl)
    message(FATAL_ERROR "HOLDFAST_WITH_NVCC is on, and nvcc or CCCL was not found")
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${HOLDFAST_NVCC} CACHE FILEPATH "The CUDA compiler")
  endif()
  enable_language(CUDA)
endif()

# Gives a target's .cu files the chosen CCCL, ahead of the one that nvcc adds by itself.
function(holdfast_use_thrust target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:-I${HOLDFAST_CCCL_INCLUDE_DIR}>)
endfunction()
