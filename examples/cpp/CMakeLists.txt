# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/example
cmake_minimum_required(VERSION 3.25)
project(mfuse_example LANGUAGES CXX)

find_package(mfuse 0.1 REQUIRED)
add_executable(job_mfu job_mfu.cpp)
target_link_libraries(job_mfu PRIVATE mfuse::mfuse)
