// What `mfuse run --fuse` has to say of the fusion, for the terminal and for the page.
#pragma once

#include <string>
#include <vector>

#include "common/json.h"

namespace mfuse::report {

struct RunSummary {
  std::string headline;                         // Empty if no fusion was tried.
  std::vector<std::string> coverage;            // Sentences on how much was taken, which come before any other figure.
  std::vector<std::vector<std::string>> table;  // The first row holds the headings, and the first column the labels.
  std::vector<std::string> sentences;
  std::vector<std::string> code;  // The lines that make the fusion permanent.
};

std::string as_text(const RunSummary& summary, std::size_t width);
void write_members(const RunSummary& summary, json::Writer& out);

}  // namespace mfuse::report
