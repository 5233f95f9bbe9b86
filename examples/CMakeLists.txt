# The examples use the public API alone.
add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE fp8scope::fp8scope)

add_executable(any_device any_device.c)
target_link_libraries(any_device PRIVATE fp8scope::fp8scope)
if(FP8SCOPE_HAS_CUDA)
    target_compile_definitions(any_device PRIVATE WITH_CUDA)
    target_link_libraries(any_device PRIVATE CUDA::cudart_static)
endif()

add_subdirectory(train_gpt)
add_subdirectory(feature)
