holdfast_dependency(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)
holdfast_dependency(nlohmann_json
                    https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)

# libcsv installs no CMake package.
find_path(HOLDFAST_LIBCSV_INCLUDE_DIR csv.h)
find_library(HOLDFAST_LIBCSV_LIBRARY csv)
if(HOLDFAST_LIBCSV_INCLUDE_DIR AND HOLDFAST_LIBCSV_LIBRARY)
  add_library(holdfast_libcsv INTERFACE)
  target_include_directories(holdfast_libcsv SYSTEM INTERFACE ${HOLDFAST_LIBCSV_INCLUDE_DIR})
  target_link_libraries(holdfast_libcsv INTERFACE ${HOLDFAST_LIBCSV_LIBRARY})
else()
  include(FetchContent)
  FetchContent_Declare(libcsv DOWNLOAD_EXTRACT_TIMESTAMP ON SOURCE_SUBDIR only-the-sources
    URL https://github.com/rgamble/libcsv/archive/44f79cf45e17175c2549689e2a9d2784de568456.tar.gz)
  FetchContent_MakeAvailable(libcsv)
  enable_language(C)
  add_library(holdfast_libcsv STATIC ${libcsv_SOURCE_DIR}/libcsv.c)
  target_include_directories(holdfast_libcsv SYSTEM PUBLIC ${libcsv_SOURCE_DIR})
endif()

add_library(holdfast_trace_reader STATIC reader.cpp)
target_include_directories(holdfast_trace_reader PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(holdfast_trace_reader PRIVATE holdfast_libcsv)
holdfast_warnings(holdfast_trace_reader)

foreach(part css js html)
  file(READ page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${part})
endforeach()
string(CONFIGURE "${page_html}" page_html @ONLY)
configure_file(page/page_template.hpp.in page_template.hpp @ONLY)

add_executable(holdfast-trace main.cpp page.cpp replay.cpp)
target_include_directories(holdfast-trace SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(holdfast-trace PRIVATE HOLDFAST_TRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(holdfast-trace PRIVATE
  holdfast::compiled holdfast_trace_reader CLI11::CLI11 nlohmann_json::nlohmann_json)
holdfast_warnings(holdfast-trace)
if(HOLDFAST_INSTALL)
  install(TARGETS holdfast-trace)
endif()
