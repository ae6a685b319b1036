#include "report/html/html.h"

#include <cmath>

#include "analysis/wording.h"
#include "report/fields.h"
#include "report/json.h"
#include "report/ranks.h"

namespace mfuse::report {
namespace {

constexpr char kPage[] =
#include "page.inc"
    ;
constexpr std::string_view kPlaceholder = "/* report */";

// A thousandth is finer than a pixel, and takes a quarter of the digits.
std::optional<double> coarse(std::optional<double> ratio) {
  return ratio ? std::optional(std::round(*ratio * 1000) / 1000) : std::nullopt;
}

void write_step(const analysis::Result& result, json::Writer& out) {
  const analysis::StepView& view = result.step_view;
  out.field("duration_us", view.duration_us);
  out.key("series").object([&] {
    out.key("busy").array(view.busy, [&](double share) { out.value(coarse(share)); });
    for (std::size_t index = 0; index < analysis::kActivities; ++index) {
      out.key(analysis::kActivityKeys[index]).array(view.measured, [&](const analysis::Measured& slice) {
        out.value(coarse(slice.values[index]));
      });
    }
  });
  out.key("spans").array(view.spans, [&](const analysis::StepView::Span& span) {
    out.object([&] {
      out.field("layer", span.layer);
      out.field("in_backward", span.in_backward);
      out.field("start_us", span.start_us);
      out.field("duration_us", span.duration_us);
    });
  });
}

// In the order of Result::layers, to which the spans refer.
void write_totals(const analysis::Layer& layer, json::Writer& out) {
  out.field("name", layer.name);
  for (const Figure& figure : figures_of(layer.total)) out.field(figure.key, figure.value);
  out.field("too_short", layer.total.too_short);
  out.field("bound", bound_name(layer.total));
}

}  // namespace

std::string as_html(const analysis::Result& result, const analysis::Job& job, const RunSummary* run) {
  json::Writer out;
  out.object([&] {
    out.field("version", kJsonVersion);
    out.key("trace").object([&] { write_members(result, out); });
    out.key("job").object([&] { write_members(job, out); });
    out.field("focus", job.focus);
    if (run != nullptr && !run->headline.empty()) out.key("run").object([&] { write_members(*run, out); });
    out.key("totals").array(result.layers, [&](const auto& layer) { out.object([&] { write_totals(layer, out); }); });
    out.key("short_names").array(result.kernels, [&](const auto& each) {
      out.value(analysis::short_kernel_name(each.name));
    });
    out.key("step").object([&] { write_step(result, out); });
    out.key("labels").object([&] {
      for (const analysis::Stage& stage : result.waterfall) out.field(info(stage.cause).key, info(stage.cause).label);
    });
  });

  // Only "<" can end a script element, or open a comment in it. In JSON it occurs only in strings, which can escape it.
  std::string data;
  for (const char letter : out.text())
    data += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  std::string page = kPage;
  return page.replace(page.find(kPlaceholder), kPlaceholder.size(), data);
}

}  // namespace mfuse::report
