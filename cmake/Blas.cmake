# Defines fp8scope_blas. The first choice is OpenBLAS's OpenMP build, linked statically with its
# symbols hidden: the pthread build fights OpenMP for the cores, and a shared one would change the
# results of a program that has a BLAS of its own.

add_library(fp8scope_blas INTERFACE)
find_library(FP8SCOPE_OPENBLAS_ARCHIVE openblas-openmp/libopenblas.a)
find_path(FP8SCOPE_CBLAS_INCLUDE cblas.h PATH_SUFFIXES openblas-openmp openblas REQUIRED)
target_include_directories(fp8scope_blas SYSTEM INTERFACE ${FP8SCOPE_CBLAS_INCLUDE})

if(FP8SCOPE_OPENBLAS_ARCHIVE)
    target_link_libraries(fp8scope_blas INTERFACE ${FP8SCOPE_OPENBLAS_ARCHIVE} OpenMP::OpenMP_C m)
    target_link_options(fp8scope_blas INTERFACE LINKER:--exclude-libs,libopenblas.a)
else()
    find_package(BLAS REQUIRED)
    target_link_libraries(fp8scope_blas INTERFACE BLAS::BLAS)
endif()
