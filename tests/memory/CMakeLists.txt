# This test holds the library's parts itself, so that the linker can send their allocations to it.
add_executable(memory_failures test_failures.c failing_allocator.c
    ../support/check.c ../support/sandbox.c)
target_include_directories(memory_failures PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(memory_failures PRIVATE BUILD_DIR="${PROJECT_BINARY_DIR}")
target_link_libraries(memory_failures PRIVATE ${FP8SCOPE_PARTS} PkgConfig::CMOCKA)
foreach(function malloc calloc realloc aligned_alloc posix_memalign strdup strndup asprintf
                 tsearch open_memstream json_loadb cblas_sgemm)
    target_link_options(memory_failures PRIVATE LINKER:--wrap=${function})
endforeach()
set_target_properties(memory_failures PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME memory_failures COMMAND memory_failures)
if(EXISTS /dev/shm) # each of its hundreds of runs syncs a database
    set_tests_properties(memory_failures PROPERTIES ENVIRONMENT TMPDIR=/dev/shm)
endif()
