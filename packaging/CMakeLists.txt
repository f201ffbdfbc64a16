# What is installed, and the .deb. The component "ckptfs" is everything but the GPU library, which
# its users get with pip, where their training code runs.
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ckptfs)

install(TARGETS ckptfs)
# `ckptfs run` looks for it here, from its own place.
install(TARGETS ckptfs-preload DESTINATION lib/ckptfs)
install(FILES systemd/ckptfs@.service DESTINATION lib/systemd/system)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME ckptfs)
# Not under doc/, which minimal systems and container images leave out.
set(examples ${CMAKE_INSTALL_DATADIR}/ckptfs)
install(FILES ckpt.conf DESTINATION ${examples})
install(DIRECTORY iam kubernetes DESTINATION ${examples})
install(FILES prometheus/alerts.yml prometheus/prometheus.yml DESTINATION ${examples}/prometheus)
install(PROGRAMS slurm/prolog.sh slurm/epilog.sh DESTINATION ${examples}/slurm)
install(FILES ${PROJECT_SOURCE_DIR}/README.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)

file(READ install.cmake.in script)
string(CONFIGURE "${script}" script @ONLY)
install(CODE "${script}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS install.cmake.in)

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};${PROJECT_NAME};ckptfs;/")
set(CPACK_PACKAGE_CONTACT "The ckptfs project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "FUSE filesystem for training checkpoints")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Checkpoints are saved at the speed of the local disk, and mirrored to S3 or a
directory in the background. Archived ones are fetched when read, and a
replacement node recovers by mounting.")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION utils)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Debian's symbol file for libfuse dates the call that passthrough needs too early. fuse3 depends on
# the library of its own version.
string(REGEX MATCH "^[0-9]+\\.[0-9]+" fuse_series "${FUSE_VERSION}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, fuse3 (>= ${fuse_series})")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS bash-completion)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA CONFIGURE_DEPENDS debian/*)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
