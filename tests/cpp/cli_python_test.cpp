#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "cli/python.h"

namespace mfuse::cli {
namespace {

namespace fs = std::filesystem;

class PythonBeside : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "mfuse-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    scripts_ = pattern;
  }
  void TearDown() override { fs::remove_all(scripts_); }

  fs::path add_file(const char* name, fs::perms permissions = fs::perms::owner_all) {
    fs::path path = scripts_ / name;
    std::ofstream(path).put('\n');
    fs::permissions(path, permissions);
    return path;
  }

  fs::path scripts_;
};

TEST_F(PythonBeside, PrefersPython3ToPython) {
  const fs::path python = add_file("python");
  EXPECT_EQ(python_beside(scripts_ / "mfuse"), python);
  const fs::path python3 = add_file("python3");
  EXPECT_EQ(python_beside(scripts_ / "mfuse"), python3);
}

TEST_F(PythonBeside, KeepsTheLinkOfAVirtualEnvironment) {
  fs::create_symlink(add_file("system-python"), scripts_ / "python3");
  EXPECT_EQ(python_beside(scripts_ / "mfuse"), scripts_ / "python3");
}

TEST_F(PythonBeside, FallsBackToThePathWhenNothingThereRuns) {
  add_file("python3", fs::perms::owner_read);
  fs::create_directory(scripts_ / "python");
  EXPECT_EQ(python_beside(scripts_ / "mfuse"), "python3");
}

}  // namespace
}  // namespace mfuse::cli
