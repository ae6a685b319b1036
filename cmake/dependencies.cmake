# Third-party C++ libraries: the system's packages where they are installed, and a download where they are not.

include(FetchContent)

FetchContent_Declare(CLI11
  GIT_REPOSITORY https://github.com/CLIUtils/CLI11.git
  GIT_TAG v2.5.0
  GIT_SHALLOW ON
  SYSTEM
  FIND_PACKAGE_ARGS 2.1 CONFIG)
FetchContent_MakeAvailable(CLI11)

if(MFUSE_BUILD_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest.git
    GIT_TAG v1.15.2
    GIT_SHALLOW ON
    SYSTEM
    FIND_PACKAGE_ARGS CONFIG)
  FetchContent_MakeAvailable(GTest)
endif()
