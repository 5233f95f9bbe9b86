fp8scope_folder(kernels reference cpu harness)
target_link_libraries(fp8scope_kernels PUBLIC m PRIVATE fp8scope_blas OpenMP::OpenMP_C)
