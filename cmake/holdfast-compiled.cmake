# holdfast::compiled builds the slow paths once. An installed package has their source too, so they
# get the consumer's own compiler, flags and cuda.h. Nothing is built unless a target links it.
function(holdfast_add_compiled folder)
  if(TARGET holdfast::compiled)
    return()
  endif()
  set(sources ${folder}/holdfast.cpp)
  if(CMAKE_CUDA_COMPILER_LOADED AND NOT CMAKE_CXX_COMPILER_LOADED)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
  endif()
  add_library(holdfast_compiled STATIC EXCLUDE_FROM_ALL ${sources})
  target_compile_definitions(holdfast_compiled PUBLIC HOLDFAST_COMPILED)
  target_link_libraries(holdfast_compiled PUBLIC holdfast::holdfast)
  set_target_properties(holdfast_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)

  # Not an alias, which a consumer's install(EXPORT) would have to export too.
  add_library(holdfast::compiled INTERFACE IMPORTED GLOBAL)
  target_link_libraries(holdfast::compiled INTERFACE holdfast_compiled)
endfunction()
