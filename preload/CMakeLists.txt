# It is loaded into other people's programs, so it links only libc, and never a sanitizer.
add_library(ckptfs-preload MODULE calls.c loans.c ../gpu/lib/borrow.c)
set_target_properties(ckptfs-preload PROPERTIES C_VISIBILITY_PRESET hidden
                                                LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_options(ckptfs-preload PRIVATE -fno-sanitize=all)
target_link_options(ckptfs-preload PRIVATE -fno-sanitize=all LINKER:--as-needed,--no-undefined)
target_link_libraries(ckptfs-preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(ckptfs ckptfs-preload)
