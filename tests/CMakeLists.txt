# Tests reach the library's internals through one shared object that hides nothing.
add_library(fp8scope_internal SHARED)
target_link_libraries(fp8scope_internal PUBLIC fp8scope_inspect PRIVATE ${FP8SCOPE_PARTS})
add_library(fp8scope_unhidden INTERFACE)
target_link_libraries(fp8scope_unhidden INTERFACE $<TARGET_FILE:fp8scope_internal>
    PkgConfig::CMOCKA PkgConfig::JANSSON PkgConfig::SQLITE OpenMP::OpenMP_C Threads::Threads m)
add_dependencies(fp8scope_unhidden fp8scope_internal)
target_include_directories(fp8scope_unhidden INTERFACE
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(fp8scope_unhidden INTERFACE
    SOURCE_DIR="${PROJECT_SOURCE_DIR}" BUILD_DIR="${PROJECT_BINARY_DIR}")

file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(fp8scope_test_support STATIC ${support})
target_link_libraries(fp8scope_test_support PUBLIC fp8scope_unhidden)

function(fp8scope_named_test name)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE fp8scope_test_support)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endfunction()

function(fp8scope_skipped_test name reason)
    add_test(NAME ${name} COMMAND sh -c "echo 'skipped: ${reason}'; exit 77")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Makes a test of FOLDER/test_NAME.c, called FOLDER_NAME.
function(fp8scope_test source)
    cmake_path(ABSOLUTE_PATH source)
    string(REGEX REPLACE ".*/([^/]+)/test_([^/]+)\\.c$" "\\1_\\2" name ${source})
    fp8scope_named_test(${name} ${source} ${ARGN})
endfunction()

# A folder with a CMakeLists.txt looks after itself. In the others, each test_*.c is a test.
file(GLOB folders CONFIGURE_DEPENDS *)
foreach(folder ${folders})
    file(GLOB own_list CONFIGURE_DEPENDS ${folder}/CMakeLists.txt)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/test_*.c)
    if(own_list)
        add_subdirectory(${folder})
        continue()
    endif()
    foreach(source ${sources})
        fp8scope_test(${source})
    endforeach()
endforeach()
