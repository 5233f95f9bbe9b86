# fp8scope_standins has the functions of the CUDA runtime and of cuBLASLt. CUPTI and NCCL are
# apart, under their real names, because the module opens them by those names.

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(cupti|nccl).c$")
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

if(FP8SCOPE_NCCL_INCLUDE)
    add_library(fp8scope_standin_nccl SHARED nccl.c)
    target_include_directories(fp8scope_standin_nccl SYSTEM PUBLIC ${FP8SCOPE_NCCL_INCLUDE})
    target_link_libraries(fp8scope_standin_nccl PRIVATE fp8scope_standins m)
    set_target_properties(fp8scope_standin_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standins)
endif()
