# A wheel's build takes cuda.h from NVIDIA's Python package, so it needs no toolkit. If the package
# is missing, as it may be without build isolation, the usual search follows.
find_path(HOLDFAST_CUDA_INCLUDE_DIR cuda.h PATHS ${CMAKE_PREFIX_PATH}
          PATH_SUFFIXES nvidia/cu13/include NO_DEFAULT_PATH)
message(STATUS "holdfast: cuda.h from Python packages: ${HOLDFAST_CUDA_INCLUDE_DIR}")
