# Helpers for holdfast's own programs. Nothing here reaches a consumer's targets.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Turns on the project's warnings; CMAKE_COMPILE_WARNING_AS_ERROR makes them errors.
function(holdfast_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wshadow -Wconversion>)
endfunction()

# Uses an installed package, or else downloads the given release of it.
macro(holdfast_dependency name url)
  find_package(${name} QUIET GLOBAL)
  if(NOT ${name}_FOUND)
    include(FetchContent)
    FetchContent_Declare(${name} URL ${url} SYSTEM DOWNLOAD_EXTRACT_TIMESTAMP ON)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()
