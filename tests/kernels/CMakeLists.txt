add_library(fp8scope_cast_rig STATIC cast_rig.c)
target_link_libraries(fp8scope_cast_rig PUBLIC fp8scope_test_support)

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${sources})
    fp8scope_test(${source})
    string(REGEX REPLACE ".*/test_([^/]+)\\.c$" "kernels_\\1" name ${source})
    target_link_libraries(${name} PRIVATE fp8scope_cast_rig)
endforeach()

# NVIDIA's conversions are plain C in headers, so they serve without the CUDA back end too.
find_path(FP8SCOPE_NVIDIA_CONVERSIONS cuda_fp4.h
          HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS /usr/local/cuda/include)
if(FP8SCOPE_NVIDIA_CONVERSIONS)
    target_include_directories(kernels_nvidia SYSTEM PRIVATE ${FP8SCOPE_NVIDIA_CONVERSIONS})
    target_compile_definitions(kernels_nvidia PRIVATE HAVE_NVIDIA_CONVERSIONS)
endif()
