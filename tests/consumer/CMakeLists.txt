# A user's project in one LANGUAGE, CXX or CUDA, that links holdfast::<FORM> and exports a library.
# With HOLDFAST_SOURCE_DIR it takes holdfast as a submodule would, and installs it too.
cmake_minimum_required(VERSION 3.25)
set(LANGUAGE CXX CACHE STRING "CXX or CUDA")
set(FORM holdfast CACHE STRING "holdfast or compiled")
project(consumer LANGUAGES ${LANGUAGE})

if(HOLDFAST_SOURCE_DIR)
  set(HOLDFAST_INSTALL ON)
  add_subdirectory(${HOLDFAST_SOURCE_DIR} holdfast)
  get_directory_property(targets DIRECTORY ${HOLDFAST_SOURCE_DIR} BUILDSYSTEM_TARGETS)
  get_directory_property(folders DIRECTORY ${HOLDFAST_SOURCE_DIR} SUBDIRECTORIES)
  if(NOT targets STREQUAL "holdfast_compiled;holdfast" OR folders)
    message(FATAL_ERROR "holdfast added more than its two targets: ${targets} ${folders}")
  endif()
else()
  find_package(holdfast 0.1 REQUIRED)  # an earlier version is satisfied too
  find_package(holdfast 0.2 REQUIRED)
endif()

set_source_files_properties(main.cpp second_file.cpp PROPERTIES LANGUAGE ${LANGUAGE})
add_library(second_file SHARED second_file.cpp)
set_target_properties(second_file PROPERTIES ${LANGUAGE}_VISIBILITY_PRESET hidden)
target_link_libraries(second_file PUBLIC holdfast::${FORM})
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE second_file)

install(TARGETS second_file EXPORT consumer)
install(EXPORT consumer DESTINATION share/cmake/consumer)
