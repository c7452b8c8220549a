# A simulated libcuda.so.1. A program runs on it when LD_LIBRARY_PATH names HOLDFAST_SIM_DIR.
set(HOLDFAST_SIM_DIR ${PROJECT_BINARY_DIR}/sim CACHE INTERNAL "The simulated driver's folder")

add_library(holdfast_sim_driver SHARED
  blocking.cpp capture.cpp contexts.cpp control.cpp errors.cpp graphs.cpp kernels.cpp managed.cpp
  mapping.cpp memory.cpp pools.cpp scheduler.cpp streams.cpp transfers.cpp)
set_target_properties(holdfast_sim_driver PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  LIBRARY_OUTPUT_DIRECTORY $<1:${HOLDFAST_SIM_DIR}>)
target_compile_features(holdfast_sim_driver PUBLIC cxx_std_20)
target_link_libraries(holdfast_sim_driver PUBLIC holdfast::cuda_headers PRIVATE holdfast::holdfast)
# nodelete: the driver's thread outlives dlclose.
target_link_options(holdfast_sim_driver PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
holdfast_warnings(holdfast_sim_driver)

# Lets a program call cu* functions. It gets no RPATH, so LD_LIBRARY_PATH chooses its driver.
function(holdfast_link_driver target)
  target_link_libraries(${target} PRIVATE holdfast_sim_driver)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()
