#include "cli/completion/offers.h"

#include <string_view>
#include <vector>

#include "common/text.h"
#include "roofline/gpu_table.h"

namespace mfuse::cli {
namespace {

// The answer "words", with those that continue what is typed.
class Words {
 public:
  explicit Words(std::string_view typed) : typed_(typed) {}

  void add(const std::string& word, const std::string& meaning = "") {
    if (word.starts_with(typed_)) answer_ += word + (meaning.empty() ? "" : '\t' + meaning) + '\n';
  }

  const std::string& answer() const { return answer_; }

 private:
  std::string_view typed_;
  std::string answer_ = "words\n";
};

bool takes_value(const CLI::Option& option) { return option.get_items_expected_max() > 0; }

// What the help shows for an option's value, without what a validator adds to it.
std::string kind_of(const CLI::Option& option) {
  const std::string name = option.get_type_name();
  return name.substr(0, name.find(':'));
}

// `prefix` is "--option=" where the value is joined to its option.
std::string values(const CLI::Option& option, std::string_view typed, const std::string& prefix = "") {
  const std::string kind = kind_of(option);
  if (kind == "FILE" || kind == "PATH" || kind == "DIR" || kind == "TRACE") return "files\n";
  Words words(typed);
  if (kind.find('|') != std::string::npos) {
    for (const std::string_view choice : split(kind, '|')) words.add(prefix + std::string(choice));
  } else if (kind == "NAME" && option.check_lname("gpu")) {
    for (const roofline::Gpu& gpu : roofline::kGpus) words.add(prefix + std::string(gpu.name));
  }
  return words.answer();
}

std::string option_names(const CLI::App& command, std::string_view typed) {
  Words words(typed);
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group().empty()) continue;  // Hidden from the help.
    for (const std::string& name : option->get_lnames()) words.add("--" + name, option->get_description());
  }
  return words.answer();
}

// Where the words before the cursor have led.
struct Position {
  const CLI::App* command;
  const CLI::Option* awaits_value = nullptr;
  std::size_t operands = 0;
  bool options_ended = false;

  // Nothing if the command takes no more.
  const CLI::Option* next_operand() const {
    std::size_t taken = 0;
    for (const CLI::Option* option : command->get_options()) {
      if (option->get_positional()) taken += option->get_items_expected_max();
      if (taken > operands) return option;
    }
    return nullptr;
  }

  void pass(const std::string& word) {
    if (awaits_value != nullptr) {
      if (word != "=") awaits_value = nullptr;  // Bash makes three words of --option=value.
    } else if (!options_ended && word.starts_with('-')) {
      options_ended = word == "--";
      const CLI::Option* option = command->get_option_no_throw(word);
      if (option != nullptr && takes_value(*option)) awaits_value = option;
    } else if (const auto named =
                   command->get_subcommands([&](const CLI::App* each) { return each->check_name(word); });
               !named.empty()) {
      command = named.front();
    } else {
      // The options after another program's name are that program's.
      const CLI::Option* operand = next_operand();
      options_ended |= operand != nullptr && kind_of(*operand) == "COMMAND";
      ++operands;
    }
  }
};

}  // namespace

std::string offers(const CLI::App& app, std::span<char* const> words) {
  const std::string typed = words.empty() ? "" : words.back();
  Position at{&app};
  for (std::size_t index = 0; index + 1 < words.size(); ++index) at.pass(words[index]);

  if (at.awaits_value != nullptr) return values(*at.awaits_value, typed);
  if (!at.options_ended && typed.starts_with('-')) {
    const std::size_t equals = typed.find('=');
    const CLI::Option* option = at.command->get_option_no_throw(typed.substr(0, equals));
    const bool is_joined = equals != std::string::npos && option != nullptr;
    return is_joined ? values(*option, typed, typed.substr(0, equals + 1)) : option_names(*at.command, typed);
  }
  if (const CLI::Option* operand = at.next_operand()) {
    if (kind_of(*operand) != "COMMAND") return values(*operand, typed);
    return at.operands == 0 && typed.find('/') == std::string::npos ? "programs\n" : "files\n";
  }
  if (at.command != &app) return option_names(*at.command, typed);
  Words commands(typed);
  for (const CLI::App* each : app.get_subcommands({})) {
    if (!each->get_group().empty()) commands.add(each->get_name(), each->get_description());
  }
  return commands.answer();
}

}  // namespace mfuse::cli
