find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(fake_cuda SHARED fake_cuda.c)
target_include_directories(fake_cuda PRIVATE ../lib)
target_link_libraries(fake_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(fake_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

foreach(name plan ring)
  add_executable(gpu_test_${name} test_${name}.c)
  target_link_libraries(gpu_test_${name} PRIVATE gpu_objects fake_cuda PkgConfig::CMOCKA)
  add_test(NAME gpu_test_${name} COMMAND gpu_test_${name})
endforeach()
target_compile_definitions(gpu_test_ring PRIVATE FAKE_CUDA="$<TARGET_FILE:fake_cuda>")
target_link_options(gpu_test_ring PRIVATE -Wl,--wrap=access,--wrap=pread64,--wrap=storage_of)

# For the end-to-end tests, which also compile declarations.c against NVIDIA's headers.
add_executable(gpu_read gpu_read.c)
target_link_libraries(gpu_read PRIVATE gpu_objects)
add_dependencies(gpu_read fake_cuda)
set_target_properties(gpu_read PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_executable(gpu_declarations declarations.c)
target_include_directories(gpu_declarations PRIVATE ../lib)
set_target_properties(gpu_declarations PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
