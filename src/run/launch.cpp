#include "run/launch.h"

#include <unistd.h>

#include <cstdlib>

#include "common/errors.h"
#include "common/format.h"
#include "common/json.h"
#include "report/analyze.h"
#include "run/child.h"
#include "run/folder.h"
#include "run/reporter.h"
#include "run/training_report.h"

namespace mfuse::run {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDefaultParent = "mfuse-runs";
// Importing the package would import torch. The empty entry is the current folder, which may hold another "mfuse".
constexpr const char* kPrintPackage =
    "import importlib.util, os, sys; sys.path[:] = filter(None, sys.path);"
    "sys.stdout.buffer.write(os.fsencode(importlib.util.find_spec('mfuse').origin))";

// The folder of the sitecustomize.py that takes mfuse into the command's Pythons.
std::optional<fs::path> boot_folder(const fs::path& python) {
  const std::string output = output_of({python.string(), "-c", kPrintPackage});
  const fs::path package = fs::path(output.substr(output.rfind('\n') + 1)).parent_path();
  std::error_code ignored;
  const fs::path folder = fs::absolute(package / "run" / "boot", ignored);
  return !package.empty() && fs::exists(folder / "sitecustomize.py", ignored) ? std::optional(folder) : std::nullopt;
}

fs::path choose_folder(const Request& request) {
  if (request.out) return make_run_folder(*request.out);
  try {
    return make_run_folder(kDefaultParent);
  } catch (const InputError& error) {
    const fs::path elsewhere = fs::temp_directory_path() / formatted("{}-{}", kDefaultParent, getuid());
    say(formatted("{}; using {}", error.what(), elsewhere.string()));
    return make_run_folder(elsewhere);
  }
}

// python/mfuse/run/hooks.py reads these.
void set_environment(const Request& request, const fs::path& boot, const fs::path& folder) {
  json::Writer settings;
  settings.object([&] {
    settings.field("fuse", request.fuses);
    settings.field("precision", request.precision);
    settings.field("counters", request.has_counters);
    settings.field("watch", request.watches);
    settings.field("warmup", request.warmup);
    settings.field("steps", request.steps);
    settings.field("model", request.model);
  });
  setenv("MFUSE_RUN", std::string(settings.text()).c_str(), 1);
  setenv("MFUSE_RUN_FOLDER", folder.c_str(), 1);  // Not in the JSON, as a path need not be UTF-8.
  const char* path = std::getenv("PYTHONPATH");
  const bool has_path = path != nullptr && *path != '\0';
  setenv("PYTHONPATH", (has_path ? formatted("{}:{}", boot.string(), path) : boot.string()).c_str(), 1);
}

}  // namespace

void launch(const Request& request, const fs::path& python) {
  const analysis::Options options = report::analysis_options(request.peak_tflops);
  const std::optional<fs::path> boot = boot_folder(python);
  if (!boot) {
    say(formatted("{} has no mfuse package, so the command runs unwatched. Set MFUSE_PYTHON to a Python that has it.",
                  python.string()));
    Supervisor::end_as(Supervisor().run(request.command));
  }
  const fs::path folder = choose_folder(request);
  set_environment(request, *boot, folder);
  const Supervisor supervisor;
  const Reporter reporter(folder, options);
  const Ending ending = supervisor.run(request.command);
  reporter.finish(ending, supervisor);
  if (std::error_code unless_empty; !request.out) fs::remove(folder.parent_path(), unless_empty);
  Supervisor::end_as(ending);
}

}  // namespace mfuse::run
