# Enables CUDA and defines `mfuse_cuda_headers`, which lets the host compiler see the toolkit's headers, and `mfuse_cutlass`.
#
# The compiler is the first of: the one named by CMAKE_CUDA_COMPILER or CUDACXX; NVIDIA's PyPI packages in the
# Python environment that runs the build; the system's toolkit.

if(NOT Python_EXECUTABLE)
  find_program(Python_EXECUTABLE NAMES python3 python)
endif()
# pip's isolated builds put their requirements on sys.path, not in site-packages.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE import_folders ERROR_QUIET)

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc nvcc PATHS ${import_folders} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH NO_CACHE)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler")
    # nvcc looks for its runtime in lib64/, but the PyPI packages put it in lib/.
    cmake_path(SET runtime_folder NORMALIZE "${nvcc}/../../lib")
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${runtime_folder}\"")
  endif()
endif()

# Machine code for Ampere, Ada and Hopper; newer GPUs compile the PTX when they load the library.
if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 90-virtual)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # Debian 12's CMake is one patch release too old to know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")

add_library(mfuse_cuda_headers INTERFACE)
foreach(folder IN LISTS CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES)
  target_include_directories(mfuse_cuda_headers SYSTEM INTERFACE "${folder}")
  if(IS_DIRECTORY "${folder}/cccl")
    target_include_directories(mfuse_cuda_headers SYSTEM INTERFACE "${folder}/cccl")
  endif()
endforeach()

find_path(MFUSE_CUTLASS_HEADERS cute/arch/mma_sm90_gmma.hpp HINTS ${import_folders} PATH_SUFFIXES cutlass_library/source/include)
if(NOT MFUSE_CUTLASS_HEADERS)
  message(FATAL_ERROR "The Hopper kernels need CUTLASS 4: pip install nvidia-cutlass, or set MFUSE_CUTLASS_HEADERS to its include folder")
endif()
add_library(mfuse_cutlass INTERFACE)
target_include_directories(mfuse_cutlass SYSTEM INTERFACE "${MFUSE_CUTLASS_HEADERS}")
