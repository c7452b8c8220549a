# holdfast::compiled builds the slow paths once. An installed package has their source too, so they
# get the consumer's own compiler, flags and cuda.h. Nothing is built unless a target links it.
function(holdfast_add_compiled folder)
  if(TARGET holdfast::compiled)
    return()
  endif()
  add_library(holdfast_compiled STATIC EXCLUDE_FROM_ALL ${folder}/arena.cpp ${folder}/pool.cpp)
  add_library(holdfast::compiled ALIAS holdfast_compiled)
  target_compile_definitions(holdfast_compiled PUBLIC HOLDFAST_COMPILED)
  target_link_libraries(holdfast_compiled PUBLIC holdfast::holdfast)
  set_target_properties(holdfast_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()
