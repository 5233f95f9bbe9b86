# The programs here are watched from outside, and link nothing of the library.

function(fp8scope_watched name kind)
    if(kind STREQUAL PROGRAM)
        add_executable(${name} ${ARGN})
    else()
        add_library(${name} ${kind} ${ARGN})
    endif()
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
    target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
    set_target_properties(${name} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/watched
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/watched)
endfunction()

fp8scope_watched(plain_blas SHARED watched/plain_blas.c)
fp8scope_watched(blas_user PROGRAM watched/blas_user.c)
fp8scope_watched(blas_plugin MODULE watched/blas_plugin.c)
fp8scope_watched(plugin_host PROGRAM watched/plugin_host.c)
target_link_libraries(blas_user PRIVATE plain_blas)
target_link_libraries(blas_plugin PRIVATE plain_blas)

fp8scope_test(test_blas.c)
fp8scope_test(test_numpy.c)
add_dependencies(preload_blas blas_user blas_plugin plugin_host fp8scope_command fp8scope_preload)
add_dependencies(preload_numpy fp8scope_command fp8scope_preload)
target_compile_definitions(preload_numpy PRIVATE IS_SANITIZED=$<BOOL:${FP8SCOPE_SANITIZE}>)

if(FP8SCOPE_HAS_CUDA)
    fp8scope_watched(plain_cublas SHARED watched/plain_cublas.c)
    fp8scope_watched(cublas_user PROGRAM watched/cublas_user.c)
    target_link_libraries(plain_cublas PRIVATE fp8scope_standins)
    target_link_libraries(cublas_user PRIVATE plain_cublas fp8scope_cuda_emulated)
    fp8scope_test(test_cublas.c)
    add_dependencies(preload_cublas cublas_user fp8scope_command fp8scope_preload)
endif()
