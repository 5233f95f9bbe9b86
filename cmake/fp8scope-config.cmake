# find_package(fp8scope) gives fp8scope::fp8scope, and with COMPONENTS mpi, fp8scope::mpi.

include(${CMAKE_CURRENT_LIST_DIR}/fp8scope-targets.cmake)

foreach(component ${fp8scope_FIND_COMPONENTS})
    set(fp8scope_${component}_FOUND FALSE)
    if(component STREQUAL mpi AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/fp8scope-mpi-targets.cmake)
        include(CMakeFindDependencyMacro)
        find_dependency(MPI COMPONENTS C)
        include(${CMAKE_CURRENT_LIST_DIR}/fp8scope-mpi-targets.cmake)
        set(fp8scope_mpi_FOUND TRUE)
    elseif(fp8scope_FIND_REQUIRED_${component})
        set(fp8scope_FOUND FALSE)
        set(fp8scope_NOT_FOUND_MESSAGE "this installation has no component '${component}'")
    endif()
endforeach()
