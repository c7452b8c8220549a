# The package's extension modules.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi USE_SABI 3.10)
endif()

# Builds holdfast._NAME from the sources in src/NAME.
function(holdfast_extension name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/${name}/)
  Python_add_library(holdfast_${name} MODULE WITH_SOABI ${stable_abi} ${ARGN})
  set_target_properties(holdfast_${name} PROPERTIES
    OUTPUT_NAME _${name}
    INSTALL_RPATH $ORIGIN
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  holdfast_warnings(holdfast_${name})
  install(TARGETS holdfast_${name} LIBRARY DESTINATION holdfast)
endfunction()

holdfast_extension(cupy device_allocator.cpp module.cpp pinned_allocator.cpp request.cpp)
target_link_libraries(holdfast_cupy PRIVATE holdfast::c holdfast::holdfast)
holdfast_extension(dlpack module.cpp)
