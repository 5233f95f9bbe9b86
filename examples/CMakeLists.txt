# The examples use the public API alone.
add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE fp8scope::fp8scope)

add_subdirectory(train_gpt)
add_subdirectory(feature)
