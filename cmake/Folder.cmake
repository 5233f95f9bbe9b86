# fp8scope_folder(NAME [SUBFOLDERS...]) makes the object library fp8scope_NAME from the C files of
# the current folder and of the subfolders named.
#
# Code includes "NAME/file.h". Each target's include path holds a link to its own folder alone and
# inherits those of the targets that it links, so an include that points upward does not compile.
function(fp8scope_folder name)
    list(TRANSFORM ARGN APPEND /*.c OUTPUT_VARIABLE patterns)
    file(GLOB sources CONFIGURE_DEPENDS *.c ${patterns})
    add_library(fp8scope_${name} OBJECT ${sources})

    set(visible ${PROJECT_BINARY_DIR}/visible/${name})
    file(MAKE_DIRECTORY ${visible})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${visible}/${name} SYMBOLIC)
    target_include_directories(fp8scope_${name} PUBLIC ${visible} ${PROJECT_SOURCE_DIR}/include)
endfunction()
