# The kernels, compiled as plain C++ and run by emulator.cpp, behind the same C API.
get_target_property(kernel_sources mfuse_kernels SOURCES)
list(APPEND kernel_sources sm90/attention/c_api.cu sm90/attention/problem.cu sm90/delta/c_api.cpp)
list(TRANSFORM kernel_sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

file(GLOB emulator_sources CONFIGURE_DEPENDS *.cpp)
add_library(mfuse_emulated SHARED ${emulator_sources} ${kernel_sources})
target_include_directories(mfuse_emulated BEFORE PRIVATE include)
find_package(Boost CONFIG REQUIRED COMPONENTS context)
target_link_libraries(mfuse_emulated PRIVATE mfuse_common Boost::context)
# A misaligned access is fatal on a GPU and silent on x86, hence the sanitizer.
target_compile_options(mfuse_emulated PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas
                       -fsanitize=alignment -fsanitize-undefined-trap-on-error)
