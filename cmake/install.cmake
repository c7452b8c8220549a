include(CMakePackageConfigHelpers)
set(holdfast_cmake_dir ${CMAKE_INSTALL_DATADIR}/cmake/holdfast)

install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY src/compiled DESTINATION ${holdfast_cmake_dir})
install(TARGETS holdfast EXPORT holdfast-targets)
install(EXPORT holdfast-targets NAMESPACE holdfast:: DESTINATION ${holdfast_cmake_dir})
write_basic_package_version_file(holdfast-config-version.cmake
                                 COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
install(FILES cmake/holdfast-config.cmake cmake/holdfast-compiled.cmake
              cmake/holdfast-cuda-headers.cmake ${PROJECT_BINARY_DIR}/holdfast-config-version.cmake
        DESTINATION ${holdfast_cmake_dir})

# Its folders are relative to the file, so that the package can be moved.
function(holdfast_install_pc name flags libraries)
  set(home ${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig)
  file(RELATIVE_PATH includedir ${home} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  file(RELATIVE_PATH libdir ${home} ${CMAKE_INSTALL_FULL_LIBDIR})
  configure_file(cmake/holdfast.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_DATADIR}/pkgconfig)
endfunction()

holdfast_install_pc(holdfast -I${HOLDFAST_CUDA_INCLUDE_DIR} "-ldl -lpthread")
if(HOLDFAST_BUILD_C_API)
  holdfast_install_pc(holdfast-c "" "-L\${libdir} -lholdfast")
endif()
