# Each C file here is a libFuzzer target, which the script `run` builds and runs. Other builds only
# compile them, so that they keep up with the code.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
    cmake_path(GET source STEM name)
    if(FP8SCOPE_SANITIZE MATCHES fuzzer-no-link)
        add_executable(fuzz_${name} ${source})
        target_link_libraries(fuzz_${name} PRIVATE ${FP8SCOPE_PARTS})
        target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    else()
        add_library(fuzz_${name} OBJECT ${source})
        target_link_libraries(fuzz_${name} PRIVATE fp8scope_inspect PkgConfig::JANSSON)
    endif()
endforeach()
