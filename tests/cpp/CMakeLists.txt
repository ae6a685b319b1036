# Every *_test.cpp here joins one program, which sees the library as users do: through its C API.
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(mfuse_tests ${test_sources})
target_link_libraries(mfuse_tests PRIVATE mfuse mfuse_cli_helpers GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(mfuse_tests DISCOVERY_MODE PRE_TEST)
