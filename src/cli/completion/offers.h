// What a shell may offer at the cursor, from the commands' own definitions. The scripts in this folder ask for it with
// `mfuse __complete WORD...`, so they never fall behind the binary.
#pragma once

#include <CLI/App.hpp>
#include <span>
#include <string>

namespace mfuse::cli {

// `words` follow the program's name, and the last is the one that is being typed. The answer's first line is "files" or
// "programs", which the shell lists itself, or "words". Then each line holds a word, a tab and what it means.
std::string offers(const CLI::App& app, std::span<char* const> words);

}  // namespace mfuse::cli
