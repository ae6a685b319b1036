add_library(mfuse_cli_helpers STATIC python.cpp)

file(GLOB commands CONFIGURE_DEPENDS *_command.cpp)
add_executable(mfuse_cli main.cpp completion/offers.cpp ${commands})
include(completion/embed.cmake)
set_target_properties(mfuse_cli PROPERTIES OUTPUT_NAME mfuse)
target_compile_definitions(mfuse_cli PRIVATE MFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(mfuse_cli PRIVATE mfuse_cli_helpers mfuse_parts mfuse_cli11)
target_link_options(mfuse_cli PRIVATE ${MFUSE_STATIC_RUNTIME})
# Parsing arguments needs no speed, and CLI11 takes three times as long to compile when optimised.
target_compile_options(mfuse_cli PRIVATE -O0)
