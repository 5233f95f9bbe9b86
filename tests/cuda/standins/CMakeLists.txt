# fp8scope_standins has the functions of the CUDA runtime and of cuBLASLt. CUPTI is apart, under
# its real name, because the module opens it by that name.

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "cupti.c$")
add_library(fp8scope_standins SHARED ${sources})
target_include_directories(fp8scope_standins PUBLIC
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(fp8scope_standins SYSTEM PUBLIC
    ${CUDAToolkit_INCLUDE_DIRS} ${FP8SCOPE_CUPTI_INCLUDE})
target_link_libraries(fp8scope_standins PRIVATE Threads::Threads m)

add_library(fp8scope_standin_cupti SHARED cupti.c)
target_link_libraries(fp8scope_standin_cupti PRIVATE fp8scope_standins)
set_target_properties(fp8scope_standin_cupti PROPERTIES
    OUTPUT_NAME cupti SOVERSION ${CUDAToolkit_VERSION_MAJOR})

set_target_properties(fp8scope_standins fp8scope_standin_cupti PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standins)
