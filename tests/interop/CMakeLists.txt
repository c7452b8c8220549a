include(${PROJECT_SOURCE_DIR}/cmake/ecosystem.cmake)

holdfast_test(interop ipc_test.cpp pmr_test.cpp)
set_target_properties(holdfast_interop_test PROPERTIES UNITY_BUILD ON)

# A test that cannot be built still shows in ctest, as skipped.
function(holdfast_missing_test name reason)
  add_test(NAME unbuilt.${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(unbuilt.${name} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endfunction()

foreach(library IN ITEMS cccl nccl rmm)
  if(TARGET ecosystem::${library})
    holdfast_test(${library} ${library}_test.cpp)
    target_link_libraries(holdfast_${library}_test PRIVATE ecosystem::${library})
  else()
    holdfast_missing_test(${library} "${library} was not found; see HOLDFAST_PEER_PATH")
  endif()
endforeach()

if(HOLDFAST_WITH_NVCC)
  holdfast_test(thrust_cub thrust_cub_test.cu)
  holdfast_use_thrust(holdfast_thrust_cub_test)
else()
  holdfast_missing_test(thrust_cub "HOLDFAST_WITH_NVCC is off")
endif()
