# Decides whether tests and examples get a real GPU or only the simulated driver. Sets
# HOLDFAST_HAS_GPU, and HOLDFAST_ON_SIM and HOLDFAST_ON_BEST to put before a command.
try_run(holdfast_gpu_status holdfast_gpu_built SOURCES ${CMAKE_CURRENT_LIST_DIR}/find-gpu.cpp
  NO_CACHE
  CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/include"
  LINK_LIBRARIES holdfast::cuda_headers
  COMPILE_OUTPUT_VARIABLE holdfast_gpu_log
  RUN_OUTPUT_VARIABLE holdfast_gpu)

set(HOLDFAST_ON_SIM ${CMAKE_COMMAND} -E env
    --modify LD_LIBRARY_PATH=path_list_prepend:${HOLDFAST_SIM_DIR} --)
if(NOT holdfast_gpu_built)
  message(FATAL_ERROR "holdfast's headers do not compile:\n${holdfast_gpu_log}")
elseif(holdfast_gpu_status EQUAL 0)
  message(STATUS "holdfast: tests and examples run on ${holdfast_gpu}")
  set(HOLDFAST_HAS_GPU ON)
  set(HOLDFAST_ON_BEST "")
elseif(HOLDFAST_REQUIRE_GPU)
  message(FATAL_ERROR "HOLDFAST_REQUIRE_GPU is on, and there is no GPU: ${holdfast_gpu}")
else()
  message(STATUS "holdfast: NO GPU. Tests and examples run on the simulated driver, and tests "
                 "that launch kernels are skipped")
  set(HOLDFAST_HAS_GPU OFF)
  set(HOLDFAST_ON_BEST ${HOLDFAST_ON_SIM})
endif()
