include("${CMAKE_CURRENT_LIST_DIR}/holdfast-cuda-headers.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/holdfast-targets.cmake")
