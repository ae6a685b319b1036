#include "report/run_summary.h"

#include "common/text.h"
#include "report/table.h"

namespace mfuse::report {

std::string as_text(const RunSummary& summary, std::size_t width) {
  std::string text = wrapped("mfuse run: ", summary.headline, width);
  if (!summary.coverage.empty()) text += '\n';
  for (const std::string& sentence : summary.coverage) text += wrapped("", sentence, width);
  if (!summary.table.empty()) {
    std::vector<Table::Column> columns;
    for (const std::string& heading : summary.table.front()) {
      columns.push_back({heading, columns.empty() ? Table::Style::kWord : Table::Style::kFigure});
    }
    Table table(std::move(columns));
    for (std::size_t row = 1; row < summary.table.size(); ++row) table.add(summary.table[row]);
    text += '\n' + table.text(width);
  }
  if (!summary.sentences.empty()) text += '\n';
  for (const std::string& sentence : summary.sentences) text += wrapped("", sentence, width);
  if (!summary.code.empty()) text += "\nTo make it permanent, import mfuse and write:\n";
  for (const std::string& line : summary.code) text += "    " + printable(line) + '\n';
  return text;
}

void write_members(const RunSummary& summary, json::Writer& out) {
  const auto write_texts = [&](const std::vector<std::string>& texts) {
    out.array(texts, [&](const std::string& text) { out.value(text); });
  };
  out.field("headline", summary.headline);
  out.key("coverage");
  write_texts(summary.coverage);
  out.key("table").array(summary.table, write_texts);
  out.key("sentences");
  write_texts(summary.sentences);
  out.key("code");
  write_texts(summary.code);
}

}  // namespace mfuse::report
