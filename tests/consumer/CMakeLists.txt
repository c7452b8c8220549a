# A user's project. With HOLDFAST_SOURCE_DIR it takes holdfast as a submodule would.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(HOLDFAST_SOURCE_DIR)
  add_subdirectory(${HOLDFAST_SOURCE_DIR} holdfast)
  get_directory_property(targets DIRECTORY ${HOLDFAST_SOURCE_DIR} BUILDSYSTEM_TARGETS)
  get_directory_property(folders DIRECTORY ${HOLDFAST_SOURCE_DIR} SUBDIRECTORIES)
  if(NOT targets STREQUAL "holdfast" OR folders)
    message(FATAL_ERROR "holdfast added more than its one target: ${targets} ${folders}")
  endif()
else()
  find_package(holdfast 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp second_file.cpp)
target_link_libraries(consumer PRIVATE holdfast::holdfast)
