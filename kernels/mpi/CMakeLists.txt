# A library of its own, so that libfp8scope depends on no MPI.
add_library(fp8scope_mpi SHARED transport.c)
add_library(fp8scope::mpi ALIAS fp8scope_mpi)
target_include_directories(fp8scope_mpi
    PRIVATE $<TARGET_PROPERTY:fp8scope_kernels,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(fp8scope_mpi PUBLIC MPI::MPI_C INTERFACE fp8scope)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(fp8scope_mpi PRIVATE LINKER:--version-script=${exports})
set_target_properties(fp8scope_mpi PROPERTIES EXPORT_NAME mpi
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
