# Where the binary, the library and the C headers go: inside the Python package in a wheel, else under the prefix.

if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(CMAKE_INSTALL_LIBDIR mfuse/lib)
  set(CMAKE_INSTALL_INCLUDEDIR mfuse/include)
else()
  include(GNUInstallDirs)
endif()

install(TARGETS mfuse_cli RUNTIME DESTINATION "${CMAKE_INSTALL_BINDIR}")
install(TARGETS mfuse LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY include/mfuse DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
