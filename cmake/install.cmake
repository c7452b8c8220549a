include(CMakePackageConfigHelpers)
set(holdfast_cmake_dir ${CMAKE_INSTALL_DATADIR}/cmake/holdfast)

install(DIRECTORY include/ TYPE INCLUDE)
install(TARGETS holdfast EXPORT holdfast-targets)
install(EXPORT holdfast-targets NAMESPACE holdfast:: DESTINATION ${holdfast_cmake_dir})
write_basic_package_version_file(holdfast-config-version.cmake
                                 COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(FILES cmake/holdfast-config.cmake cmake/holdfast-cuda-headers.cmake
              ${PROJECT_BINARY_DIR}/holdfast-config-version.cmake
        DESTINATION ${holdfast_cmake_dir})
