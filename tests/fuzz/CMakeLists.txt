# fuzz_NAME.c is a libFuzzer target, which `./run fuzz` builds with clang. They share only the
# sources that they need, to keep that build short.
file(GLOB parsers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/base/*.c ${PROJECT_SOURCE_DIR}/formats/*.c
  ${PROJECT_SOURCE_DIR}/formats/export/*.c)
foreach(source backends/archive/blocks backends/archive/loose backends/archive/manifest
    backends/archive/manifest_json backends/archive/object backends/archive/record
    job/board job/carry job/ledger job/message job/replica_set job/statement peer/message
    cli/config cli/options cli/suggest fs/control/protocol)
  list(APPEND parsers ${PROJECT_SOURCE_DIR}/${source}.c)
endforeach()
add_library(fuzzed STATIC EXCLUDE_FROM_ALL ${parsers} fuzz.c export.c)
target_compile_options(fuzzed PRIVATE -ffunction-sections)
target_compile_definitions(fuzzed PUBLIC SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")
target_link_libraries(fuzzed PUBLIC PkgConfig::GLIB PkgConfig::JANSSON PkgConfig::ISAL
  PkgConfig::ZIP PkgConfig::EXPAT PkgConfig::INIH Threads::Threads m)

add_custom_target(fuzzers)
file(GLOB programs CONFIGURE_DEPENDS fuzz_*.c)
foreach(program ${programs})
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} EXCLUDE_FROM_ALL ${program})
  target_link_libraries(${name} PRIVATE fuzzed)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer -Wl,--gc-sections,-z,start-stop-gc)
  add_dependencies(fuzzers ${name})
endforeach()
