#include "report/json.h"

#include "report/fields.h"

namespace mfuse::report {
namespace {

using analysis::Result;

std::optional<std::string_view> known(std::string_view text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

std::optional<double> in_units(std::optional<double> value, double unit) {
  return value ? std::optional(*value / unit) : std::nullopt;
}

template <class Range, class Body>
void write_objects(std::string_view key, const Range& items, json::Writer& out, Body write_members) {
  out.key(key).array(items, [&](const auto& item) { out.object([&] { write_members(item); }); });
}

void write_usage(const Result& result, const analysis::Usage& usage, json::Writer& out) {
  for (const Figure& figure : figures_of(usage)) out.field(figure.key, figure.value);
  out.field("too_short", result.counter_period_us ? std::optional(usage.too_short) : std::nullopt);
  out.field("bound", bound_name(usage));
}

void write_figures(const Result& result, json::Writer& out) {
  out.field("mfu", result.mfu);
  out.field("step_us", result.step_us);
  out.field("fp8_saving_us", result.fp8_saving_us);
  out.field("predicted_mfu", result.predicted_mfu);
  out.field("predicted_step_us", result.predicted_step_us);
  out.field("unprofiled_step_us", result.unprofiled_step_us);
  out.field("step_count", result.step_count);
  out.field("model_flops", result.model_flops);
  out.field("executed_flops", result.executed_flops);
  out.field("gpu", known(result.gpu));
  out.field("peak_tflops", in_units(result.peak_flops, 1e12));
  out.field("peak_dtype", known(result.peak_dtype));
  out.field("peak_bytes_per_s", result.peak_bytes_per_second);
  out.field("kernel_count", result.kernel_count);
  out.field("gpu_busy_us", result.gpu_busy_us);
  out.field("gpu_span_us", result.gpu_span_us);
  out.field("gemm_flops", result.gemm_flops);
  out.field("gpu_utilization", result.gpu_utilization);
  out.field("sm_efficiency_estimated", result.sm_efficiency_estimated);
  for (std::size_t index = 0; index < analysis::kActivities; ++index) {
    out.field(analysis::kActivityKeys[index], result.measured.values[index]);
  }
  out.field("counter_period_us", result.counter_period_us);
  out.field("rank", result.rank.rank);
}

void write_layer(const Result& result, const analysis::Layer& layer, json::Writer& out) {
  out.field("name", layer.name);
  out.field("kind", kind_name(layer));
  out.field("parent", layer.parent ? known(result.layers[*layer.parent].name) : std::nullopt);
  out.field("instances", layer.instances);
  write_usage(result, layer.self, out);
  out.field("total_us", layer.total.time_us);
  if (!layer.outlier) {
    out.field("outlier", std::optional<bool>());
    return;
  }
  out.key("outlier").object([&, &outlier = *layer.outlier] {
    out.field("name", outlier.name);
    out.field("pass", std::string_view(outlier.in_backward ? "backward" : "forward"));
    out.field("time_us", outlier.time_us);
    out.field("typical_us", outlier.typical_us);
  });
}

}  // namespace

void write_members(const Result& result, json::Writer& out) {
  const auto write_text = [&](const std::string& text) { out.value(text); };
  out.field("trace", result.trace);
  out.field("verdict", result.verdict().verdict);
  write_figures(result, out);
  write_objects("findings", result.findings, out, [&](const analysis::Finding& finding) {
    out.field("verdict", finding.verdict);
    out.field("time_us", finding.time_us);
    out.field("share", finding.share);
    out.field("summary", finding.summary);
    out.field("evidence", finding.evidence);
    out.field("fix", finding.fix);
    out.field("layer", known(finding.layer));
    out.field("source", known(finding.source));
  });
  write_objects("waterfall", result.waterfall, out, [&](const analysis::Stage& stage) {
    out.field("cause", info(stage.cause).key);
    out.field("time_us", stage.time_us);
    out.field("share", stage.share);
  });
  write_objects("opportunities", result.opportunities, out, [&](const analysis::Opportunity& opportunity) {
    out.field("kind", info(opportunity.kind).key);
    out.field("layer", opportunity.layer);
    out.field("saving_us", opportunity.saving_us);
    out.field("kernel_saving_us", opportunity.kernel_saving_us);
    out.field("time_us", opportunity.time_us);
    out.field("count", opportunity.kernels);
    out.key("chain").array(opportunity.chain, write_text);
    out.field("fused_op", info(opportunity.kind).fused_op);
    out.field("source", known(opportunity.source));
  });
  write_objects("layers", by_own_time(result), out,
                [&](const analysis::Layer* layer) { write_layer(result, *layer, out); });
  write_objects("kernels", result.kernels, out, [&](const analysis::Kernel& kernel) {
    out.field("name", kernel.name);
    out.field("op", known(kernel.op));
    out.field("layer", kernel.layer);
    write_usage(result, kernel.usage, out);
  });
  out.key("warnings").array(result.warnings, write_text);
}

std::string as_json(const Result& result) {
  json::Writer out;
  out.object([&] {
    out.field("version", kJsonVersion);
    write_members(result, out);
  });
  return std::string(out.text()) + '\n';
}

}  // namespace mfuse::report
