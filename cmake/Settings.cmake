# How all of the project's C is compiled, and where the products go.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Codes and scales are the same on every machine only if no compiler fuses a multiply and an add.
set(c_flags -fno-fast-math -ffp-contract=off -fno-math-errno -fno-semantic-interposition
    -Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
    -Wfloat-conversion -Wformat=2 -Wno-format-nonliteral)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    list(APPEND c_flags -Wno-format-truncation) # messages are cut to their buffers on purpose
endif()
if(FP8SCOPE_WERROR)
    list(APPEND c_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(_GNU_SOURCE FP8SCOPE_VERSION="${PROJECT_VERSION}")

if(FP8SCOPE_SANITIZE)
    set(sanitize -fsanitize=${FP8SCOPE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
    add_link_options(${sanitize})
endif()
