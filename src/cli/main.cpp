// The `mfuse` command: parses the arguments and calls the part that does the work.

#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <string>

#include "cli/python.h"

namespace {

constexpr int kDone = 0;
constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

void add_demo(CLI::App& app) {
  CLI::App* demo = app.add_subcommand("demo", "Train a built-in GPT before and after fusing, and compare");
  // The Python module defines the options, so everything after `demo` goes to it, --help included.
  demo->set_help_flag();
  demo->prefix_command();
  demo->callback([demo] { mfuse::cli::exec_python_module("mfuse.demo", demo->remaining()); });
}

int run(int argc, char** argv) {
  CLI::App app("Fuse a Transformer's training step, and see what it gains.", "mfuse");
  app.set_version_flag("--version", "mfuse " MFUSE_VERSION, "Print the version and exit");
  app.footer("Examples:\n  mfuse demo\n  mfuse demo --help");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return std::string("mfuse: ") + error.what() + "\nRun 'mfuse --help' for the commands.\n";
  });
  app.require_subcommand(0, 1);
  add_demo(app);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kWrongUsage;
  }
  // Checked here because CLI11 would answer a mistyped command with "a subcommand is required", without naming it.
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kWrongUsage;
  }
  return kDone;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "mfuse: " << error.what() << '\n';
    return kFailed;
  }
}
