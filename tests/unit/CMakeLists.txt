pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_compile_definitions(REAL_FILES="${CMAKE_CURRENT_SOURCE_DIR}/formats/real")

add_library(test_support STATIC support/memory_store.c)
target_link_libraries(test_support PUBLIC store PkgConfig::CMOCKA)

# In the cache's tests, the linker sends these calls to support/fake_clock.c and support/node.c.
add_library(test_node STATIC support/fake_clock.c support/node.c support/saves.c)
target_link_libraries(test_node PUBLIC cache test_support)
foreach(function clock_wall clock_steady clock_sleep clock_wait statx store_open pthread_create)
  target_link_options(test_node INTERFACE LINKER:--wrap=${function},--undefined=__wrap_${function})
endforeach()

# LAYER/test_NAME.c is a test program of that layer; the other files in LAYER/ are its helpers.
foreach(layer base store archive job formats cache cli export cost)
  file(GLOB programs CONFIGURE_DEPENDS ${layer}/test_*.c)
  file(GLOB helpers CONFIGURE_DEPENDS ${layer}/*.c)
  list(FILTER helpers EXCLUDE REGEX "/test_[^/]*$")
  foreach(program ${programs})
    get_filename_component(name ${program} NAME_WE)
    add_executable(${layer}_${name} ${program} ${helpers})
    target_link_libraries(${layer}_${name} PRIVATE ${layer} test_support)
    if(layer STREQUAL cache)
      target_link_libraries(${layer}_${name} PRIVATE test_node)
    endif()
    add_test(NAME ${layer}_${name} COMMAND ${layer}_${name})
  endforeach()
endforeach()

# The end-to-end tests preload these.
foreach(shim crash_shim clock_shim fault_shim command_shim)
  add_library(${shim} MODULE ../e2e/shims/${shim}.c)
  target_link_libraries(${shim} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${shim} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
