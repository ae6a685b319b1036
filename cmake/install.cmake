# What is installed, and where: inside the Python package in a wheel, else under the prefix.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(CMAKE_INSTALL_DATADIR "${SKBUILD_DATA_DIR}/share")
  set(CMAKE_INSTALL_LIBDIR mfuse/lib)
  set(CMAKE_INSTALL_INCLUDEDIR mfuse/include)
else()
  install(FILES LICENSE NOTICE DESTINATION "${CMAKE_INSTALL_DOCDIR}")
endif()

install(TARGETS mfuse_cli RUNTIME DESTINATION "${CMAKE_INSTALL_BINDIR}")
install(TARGETS mfuse EXPORT mfuse LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}"
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
file(GLOB headers CONFIGURE_DEPENDS include/mfuse/*.h)
if(NOT MFUSE_CUDA)
  list(FILTER headers INCLUDE REGEX "/(meter|roofline)\\.h$")
endif()
install(FILES ${headers} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/mfuse")

# For find_package(mfuse), which gives the target mfuse::mfuse.
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/mfuse")
install(EXPORT mfuse NAMESPACE mfuse:: FILE mfuse-config.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(mfuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/mfuse-config-version.cmake DESTINATION "${package_folder}")

set(scripts src/cli/completion)
install(FILES ${scripts}/mfuse.bash DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions" RENAME mfuse)
install(FILES ${scripts}/mfuse.zsh DESTINATION "${CMAKE_INSTALL_DATADIR}/zsh/site-functions" RENAME _mfuse)
install(FILES ${scripts}/mfuse.fish DESTINATION "${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d")
