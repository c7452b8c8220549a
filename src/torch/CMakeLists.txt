# The backend must match the user's PyTorch, so the Python package carries it as source.
install(DIRECTORY . DESTINATION holdfast/backend/torch FILES_MATCHING PATTERN "*pp")
install(FILES ../framework/memory.hpp DESTINATION holdfast/backend/framework)
install(FILES ${PROJECT_SOURCE_DIR}/include/holdfast/holdfast.h
        DESTINATION holdfast/backend/holdfast)
install(FILES ${PROJECT_SOURCE_DIR}/include/holdfast/platform/spin_lock.hpp
              ${PROJECT_SOURCE_DIR}/include/holdfast/platform/version.hpp
        DESTINATION holdfast/backend/holdfast/platform)
