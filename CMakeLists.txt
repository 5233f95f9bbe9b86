cmake_minimum_required(VERSION 3.22)
project(fp8scope VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "FP8 and FP4 training that can be watched")

option(FP8SCOPE_CUDA "Build the CUDA back end, if a toolkit is found" ON)
option(FP8SCOPE_MPI "Build the MPI library, if MPI is found" ON)
option(FP8SCOPE_TESTS "Build the tests and the benchmark, if cmocka is found" ${PROJECT_IS_TOP_LEVEL})
option(FP8SCOPE_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(FP8SCOPE_WERROR "Treat warnings as errors" OFF)
set(FP8SCOPE_SANITIZE "" CACHE STRING "Sanitizers to build with, as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Folder.cmake)

add_subdirectory(kernels)
add_subdirectory(core)
add_subdirectory(features)
add_subdirectory(inspect)

set(FP8SCOPE_PARTS fp8scope_kernels fp8scope_core fp8scope_features fp8scope_inspect)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(fp8scope SHARED)
add_library(fp8scope::fp8scope ALIAS fp8scope)
target_link_libraries(fp8scope PRIVATE ${FP8SCOPE_PARTS})
target_include_directories(fp8scope PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(fp8scope PRIVATE LINKER:--version-script=${exports})
set_target_properties(fp8scope PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})

add_subdirectory(viewer)
include(cmake/Install.cmake)
if(FP8SCOPE_EXAMPLES)
    add_subdirectory(examples)
endif()
if(FP8SCOPE_TESTS AND CMOCKA_FOUND)
    enable_testing()
    add_subdirectory(tests)
endif()
