# Each release's client and plug-in are built with that release's headers and today's library.
file(GLOB clients CONFIGURE_DEPENDS */client.c)
foreach(client ${clients})
    cmake_path(GET client PARENT_PATH folder)
    cmake_path(GET folder FILENAME version)
    add_executable(client_${version} ${client})
    target_link_libraries(client_${version} PRIVATE fp8scope m)
    add_library(feature_${version} MODULE ${folder}/feature.c)
    foreach(target client_${version} feature_${version})
        target_include_directories(${target} BEFORE PRIVATE ${folder}/include)
        set_target_properties(${target} PROPERTIES PREFIX ""
            RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
            LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
        list(APPEND needed ${target})
    endforeach()
endforeach()

fp8scope_test(test_promises.c)
add_dependencies(released_promises fp8scope_command ${needed})
