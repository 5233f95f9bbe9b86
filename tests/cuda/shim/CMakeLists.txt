# fp8scope_cuda_shim has the functions of kernels/cuda/launch.h, from the same .cu files, compiled as
# C++ and run on fibers.

file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
set(kernel_flags -include ${CMAKE_CURRENT_SOURCE_DIR}/shim.cuh -O1
    -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fno-exceptions -fno-threadsafe-statics
    -Wall -Wextra -Wno-unknown-pragmas -Wno-missing-field-initializers)
if(FP8SCOPE_WERROR)
    list(APPEND kernel_flags -Werror)
endif()
# A GPU faults on a misaligned access, which an x86 forgives: so that check is always on.
if(NOT FP8SCOPE_SANITIZE MATCHES undefined)
    list(APPEND kernel_flags -fsanitize=alignment -fsanitize-undefined-trap-on-error)
endif()
set_source_files_properties(${kernel_sources} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${kernel_flags}")

add_library(fp8scope_cuda_shim STATIC fibers.c grid.c ${kernel_sources})
set_target_properties(fp8scope_cuda_shim PROPERTIES CXX_STANDARD 17)
target_include_directories(fp8scope_cuda_shim PRIVATE
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(fp8scope_cuda_shim SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(fp8scope_cuda_shim PRIVATE Threads::Threads m)
