# The CUDA module, which the library loads on demand. Its host code is a target of its own, so that
# the tests can link it to stand-ins.

include(Kernels.cmake)

file(GLOB host_sources CONFIGURE_DEPENDS *.c)
find_path(FP8SCOPE_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include)
if(NOT FP8SCOPE_NCCL_INCLUDE)
    message(STATUS "nccl.h was not found, so the CUDA module will run on single GPUs only")
    list(FILTER host_sources EXCLUDE REGEX "/nccl_[a-z]+.c$")
endif()
add_library(fp8scope_cuda_host OBJECT ${host_sources} ../copy.c)
target_include_directories(fp8scope_cuda_host PRIVATE
    $<TARGET_PROPERTY:fp8scope_kernels,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(fp8scope_cuda_host SYSTEM PUBLIC
    ${CUDAToolkit_INCLUDE_DIRS} ${FP8SCOPE_CUPTI_INCLUDE})
if(FP8SCOPE_NCCL_INCLUDE)
    target_include_directories(fp8scope_cuda_host SYSTEM PUBLIC ${FP8SCOPE_NCCL_INCLUDE})
    target_compile_definitions(fp8scope_cuda_host PRIVATE HAS_NCCL)
endif()
cmake_path(GET FP8SCOPE_CUPTI PARENT_PATH cupti_folder)
target_compile_definitions(fp8scope_cuda_host PRIVATE
    CUPTI_SONAME="libcupti.so.${CUDAToolkit_VERSION_MAJOR}" CUPTI_FOLDER="${cupti_folder}")
target_link_libraries(fp8scope_cuda_host PUBLIC stdc++ Threads::Threads ${CMAKE_DL_LIBS} m)

# The runtime is static and hidden, so it cannot clash with the program's own. The driver is loaded
# by the runtime, so the module loads on a machine without one and can say what is missing.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(fp8scope_cuda MODULE)
target_link_libraries(fp8scope_cuda PRIVATE
    fp8scope_cuda_host fp8scope_cuda_kernels CUDA::cudart_static CUDA::cublasLt)
target_link_options(fp8scope_cuda PRIVATE LINKER:--version-script=${exports})
set_target_properties(fp8scope_cuda PROPERTIES LINKER_LANGUAGE C LINK_DEPENDS ${exports})

# The driver does not run under the host's sanitizers, so such a build has only the emulation.
if(FP8SCOPE_SANITIZE)
    set_target_properties(fp8scope_cuda fp8scope_cuda_kernels PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
