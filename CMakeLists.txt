cmake_minimum_required(VERSION 3.25...4.1)

file(STRINGS pyproject.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(mfuse VERSION ${version} LANGUAGES CXX)

option(MFUSE_BUILD_TESTS "Build the C++ tests and the kernel emulator" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)

include_directories(include src)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# What we ship carries its own C++ runtime, because conda environments often hold an older one than the compiler's.
set(MFUSE_STATIC_RUNTIME -static-libstdc++ -static-libgcc)

add_subdirectory(src/cli)
add_subdirectory(src/kernels)
add_subdirectory(src/roofline)
target_link_libraries(mfuse_kernels PRIVATE mfuse_cuda_headers)

add_library(mfuse SHARED)
target_link_libraries(mfuse PRIVATE mfuse_kernels mfuse_roofline)
# Exporting only the C API keeps our CUDA and C++ runtimes apart from the ones PyTorch loads.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(mfuse PRIVATE ${MFUSE_STATIC_RUNTIME} LINKER:--version-script=${exports} LINKER:--no-undefined)
set_target_properties(mfuse PROPERTIES LINK_DEPENDS ${exports})

include(cmake/install.cmake)

if(MFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/emulator)
  target_link_libraries(mfuse_emulated PRIVATE mfuse_cuda_headers)
  set_target_properties(mfuse_emulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_subdirectory(tests/cpp)
endif()
