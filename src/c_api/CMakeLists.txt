add_library(holdfast_c SHARED
  defaults.cpp entry_points.cpp paging.cpp resource.cpp status.cpp
  ../framework/arena_memory.cpp ../framework/library.cpp ../framework/pieces.cpp
  ../framework/segments.cpp ../framework/page_import.cpp ../framework/page_server.cpp)
add_library(holdfast::c ALIAS holdfast_c)
set_target_properties(holdfast_c PROPERTIES
  OUTPUT_NAME holdfast
  EXPORT_NAME c
  SOVERSION 0
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ON  # compiles the headers once
  UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(holdfast_c PRIVATE ..)
target_include_directories(holdfast_c INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(holdfast_c PRIVATE holdfast::holdfast)
# nodelete: the defaults outlive the plug-in that happened to load the library.
target_link_options(holdfast_c PRIVATE LINKER:-z,nodelete)
holdfast_warnings(holdfast_c)

# For holdfast's own programs, which get no RPATH from CMake once they link the driver.
function(holdfast_link_c target)
  target_link_libraries(${target} PRIVATE holdfast::c)
  target_link_options(${target} PRIVATE LINKER:-rpath,$<TARGET_FILE_DIR:holdfast_c>)
endfunction()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  install(TARGETS holdfast_c LIBRARY DESTINATION holdfast NAMELINK_SKIP)
elseif(HOLDFAST_INSTALL)
  install(TARGETS holdfast_c EXPORT holdfast-targets)
endif()
