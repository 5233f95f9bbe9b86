# A plug-in needs the library's headers and none of its symbols.
add_library(dead_rows MODULE dead_rows.c)
target_include_directories(dead_rows PRIVATE
    $<TARGET_PROPERTY:fp8scope::fp8scope,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(dead_rows PROPERTIES PREFIX "")
