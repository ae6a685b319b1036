#include <CLI/CLI.hpp>  // In newer versions, App.hpp lacks IsMember.
#include <algorithm>
#include <fstream>
#include <memory>

#include "cli/command.h"
#include "cli/python.h"
#include "run/launch.h"

namespace mfuse::cli {
namespace {

constexpr int kMostSteps = 1'000'000;

// CLI11 takes a word such as [a,b] for a list, and splits it. The script must get it whole.
void restore_last_words(std::ptrdiff_t count, std::vector<std::string>& words) {
  std::vector<std::string> typed;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) typed.push_back(word);
  if (count < std::ssize(typed)) words.assign(typed.end() - count, typed.end());
}

void add_run(CLI::App& app) {
  const auto request = std::make_shared<run::Request>();
  CLI::App* command = app.add_subcommand("run", "Profile an unedited training script, and with --fuse speed it up");
  const CLI::Option* words = command->add_option("command", request->command, "The command that trains, after --")
                                 ->required()
                                 ->type_name("COMMAND");
  CLI::Option* fuse = command->add_flag("--fuse", request->fuses,
                                        "Then fuse the model, measure again, and keep it unless it is slower");
  command->add_option("--precision", request->precision, "Fuse the large linear layers in FP8, which changes results")
      ->type_name("fp8")
      ->check(CLI::IsMember({"fp8"}).description(""))
      ->needs(fuse);
  command->add_option("--out", request->out, "Where the run's new folder goes; default: mfuse-runs")->type_name("DIR");
  command->add_option("--model", request->model, "Of several models, the one with this variable or class name")
      ->type_name("NAME");
  command->add_option("--warmup", request->warmup, "Steps before the timed ones")
      ->type_name("N")
      ->check(CLI::Range(1, kMostSteps).description(""))
      ->capture_default_str();
  command->add_option("--steps", request->steps, "Steps to time; two more are recorded")
      ->type_name("N")
      ->check(CLI::Range(1, kMostSteps).description(""))
      ->capture_default_str();
  command->add_flag_callback(
      "--no-counters", [request] { request->has_counters = false; }, "Do not sample the GPU's hardware counters");
  command->add_flag_callback(
      "--no-watch", [request] { request->watches = false; }, "Leave the script after the recording, with no summary");
  command->add_option("--peak-tflops", request->peak_tflops, "The GPU's dense peak, instead of the table's")
      ->type_name("P");
  command->positionals_at_end();  // The command's options are its own, even without the "--".
  command->footer(
      "Examples:\n  mfuse run -- python train.py\n  mfuse run --fuse -- torchrun --nproc-per-node 8 train.py");
  command->callback([request, command, words] {
    restore_last_words(std::ranges::count(command->parse_order(), words), request->command);
    run::launch(*request, chosen_python());
  });
}

const Command kRun(Command::HelpOrder::kRun, add_run);

}  // namespace
}  // namespace mfuse::cli
