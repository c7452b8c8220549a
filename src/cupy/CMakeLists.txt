# holdfast._cupy, the Python extension that holds CuPy's allocators.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi USE_SABI 3.10)
endif()

Python_add_library(holdfast_cupy MODULE WITH_SOABI ${stable_abi}
  device_allocator.cpp module.cpp pinned_allocator.cpp request.cpp)
set_target_properties(holdfast_cupy PROPERTIES
  OUTPUT_NAME _cupy
  INSTALL_RPATH $ORIGIN
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(holdfast_cupy PRIVATE holdfast::c holdfast::holdfast)
holdfast_warnings(holdfast_cupy)
install(TARGETS holdfast_cupy LIBRARY DESTINATION holdfast)
