add_library(mfuse_cli_helpers STATIC python.cpp)

add_executable(mfuse_cli main.cpp)
set_target_properties(mfuse_cli PROPERTIES OUTPUT_NAME mfuse)
target_compile_definitions(mfuse_cli PRIVATE MFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(mfuse_cli PRIVATE mfuse_cli_helpers CLI11::CLI11)
target_link_options(mfuse_cli PRIVATE ${MFUSE_STATIC_RUNTIME})
