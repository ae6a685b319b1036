#include "report/text.h"

#include <algorithm>
#include <cmath>

#include "analysis/wording.h"
#include "common/format.h"
#include "report/fields.h"
#include "report/table.h"

namespace mfuse::report {
namespace {

using analysis::Activity;
using analysis::as_percent;
using analysis::as_time;
using analysis::Cause;
using analysis::Finding;
using analysis::Layer;
using analysis::Result;
using analysis::Usage;
using Style = Table::Style;
using Row = std::vector<std::string>;

constexpr std::size_t kScreenLines = 24;
constexpr std::size_t kShortStages = 4;  // On one screen, as are the next two.
constexpr std::size_t kShortOpportunities = 3;
constexpr std::size_t kFewestLayers = 3;
constexpr std::size_t kFullKernels = 25;
constexpr double kBarWidth = 40;

std::string rate(std::optional<double> per_second, double unit) {
  return per_second ? formatted("{:.0f}", *per_second / unit) : "n/a";
}

class Page {
 public:
  Page(const Result& result, const TextOptions& options) : result_(result), options_(options) {}

  std::string text() const {
    if (!result_.step_us) return finding(result_.verdict());
    if (options_.is_full) {
      std::string page = headline();
      for (const Finding& each : result_.findings) page += '\n' + finding(each);
      return page + outliers() + '\n' + waterfall() + '\n' + layer_tree() + '\n' + kernels() + opportunities();
    }
    const std::string top =
        finding(result_.verdict()) + further_findings() + outliers() + headline() + '\n' + waterfall();
    const std::string bottom = opportunities();
    const auto used = static_cast<std::size_t>(std::ranges::count(top + bottom, '\n')) + 2;
    return top + '\n' + top_layers(std::max(kScreenLines, used + kFewestLayers) - used) + bottom;
  }

 private:
  std::string wrap(std::string_view label, std::string_view text) const { return wrapped(label, text, options_.width); }
  bool has_counters() const { return result_.measured[Activity::kSm].has_value(); }

  std::string headline() const {
    const analysis::Measured& measured = result_.measured;
    const std::string activity =
        has_counters() ? formatted("SMs {}, tensor {}, DRAM {}", as_percent(measured[Activity::kSm]),
                                   as_percent(measured[Activity::kTensor]), as_percent(measured[Activity::kDram]))
                       : formatted("SMs {}{}", as_percent(result_.sm_efficiency_estimated),
                                   result_.sm_efficiency_estimated ? " (estimated)" : "");
    std::string text = wrap("", formatted("MFU {}, step {}, utilization {}, {}", as_percent(result_.mfu, 1),
                                          as_time(result_.step_us), as_percent(result_.gpu_utilization), activity));
    if (!options_.is_full) return text;
    return text +
           wrap("", formatted("{}; peak TFLOP/s: {}{}; whole steps: {}",
                              result_.gpu.empty() ? "Unknown GPU" : result_.gpu, rate(result_.peak_flops, 1e12),
                              result_.peak_dtype.empty() ? "" : " in " + result_.peak_dtype, result_.step_count));
  }

  std::string finding(const Finding& found) const {
    std::string text = wrap("", formatted("{}: {} {}", found.verdict, found.summary, found.evidence));
    // A frame's folders matter less than its file, line and function.
    const std::string source = found.source.substr(options_.is_full ? 0 : found.source.rfind('/') + 1);
    const std::string place =
        found.layer.empty() || source.empty() ? found.layer + source : found.layer + " at " + source;
    if (!place.empty()) text += wrap("Where: ", place);
    return text + wrap("Fix:   ", found.fix);
  }

  std::string further_findings() const {
    Row others;
    for (auto other = result_.findings.begin() + 1; other != result_.findings.end(); ++other) {
      others.push_back(
          formatted("{} ({})", other->verdict, other->share < 0.01 ? "under 1%" : as_percent(other->share)));
    }
    return others.empty() ? "" : wrap("Also:  ", formatted("{}; see --full", joined(others, ", ")));
  }

  std::string outliers() const {
    std::vector<analysis::Outlier> found;
    for (const Layer& layer : result_.layers) {
      if (layer.outlier) found.push_back(*layer.outlier);
    }
    std::ranges::sort(found, {}, [](const analysis::Outlier& each) { return each.typical_us - each.time_us; });
    if (!options_.is_full && found.size() > 1) found.resize(1);
    std::string text;
    for (const analysis::Outlier& outlier : found) {
      text += wrap("Slow:  ", formatted("{} takes {} in {}, and its peers {}", outlier.name, as_time(outlier.time_us),
                                        outlier.in_backward ? "backward" : "forward", as_time(outlier.typical_us)));
    }
    return text;
  }

  std::string waterfall() const {
    std::vector<analysis::Stage> losses = result_.waterfall;
    std::erase_if(losses, [](const analysis::Stage& stage) { return stage.cause == Cause::kModelFlops; });
    Table table({{"From the peak", Style::kWord}, {"time"}, {"share"}, {"", Style::kWord}});
    double level = 1;
    const auto add = [&](std::string_view label, double time_us) {
      const double share = time_us / std::max(result_.step_us.value_or(0), 1e-9);
      const auto column = [](double height) { return std::lround(std::clamp(height, 0.0, 1.0) * kBarWidth); };
      const auto [low, high] = std::minmax({column(level), column(level - share)});
      const std::string bar = std::string(low, ' ') + std::string(high - low, share < 0 ? '+' : '#');
      table.add({std::string(label), as_time(time_us), as_percent(share, 1), bar});
      level -= share;
    };
    std::optional<double> rest;
    if (!options_.is_full) {
      std::ranges::stable_sort(losses, std::greater{}, &analysis::Stage::time_us);
      while (losses.size() + (rest ? 1 : 0) > kShortStages) {
        rest = rest.value_or(0) + losses.back().time_us;
        losses.pop_back();
      }
    }
    for (const analysis::Stage& stage : losses) add(info(stage.cause).label, stage.time_us);
    if (rest) add("all other losses", *rest);
    if (result_.mfu) add("MFU", result_.time_us(Cause::kModelFlops));
    return table.text(options_.width);
  }

  const char* sm_heading() const { return has_counters() ? "SMs" : "SMs est."; }

  std::string sm_cell(const Usage& usage) const {
    if (!has_counters()) return as_percent(usage.sm_efficiency_estimated);
    return formatted("{}{}", usage.too_short ? "~" : "", as_percent(usage.measured[Activity::kSm]));
  }

  // Those that lose the most time, rather than those that take the most.
  std::string top_layers(std::size_t count) const {
    Table table({{"Layer", Style::kName}, {"forward"}, {"backward"}, {"MFU"}, {sm_heading()}, {"bound", Style::kWord}});
    std::vector<const Layer*> layers = by_own_time(result_);
    std::erase_if(layers, [](const Layer* layer) { return layer->self.count == 0; });
    std::ranges::stable_sort(layers, std::greater{}, [](const Layer* layer) {
      return layer->self.time_us * (1 - layer->self.mfu.value_or(0));
    });
    layers.resize(std::min(count, layers.size()));
    for (const Layer* layer : layers) {
      const Usage& usage = layer->self;
      table.add({layer->name, as_time(usage.forward_us), as_time(usage.backward_us), as_percent(usage.mfu),
                 sm_cell(usage), std::string(bound_name(usage).value_or("n/a"))});
    }
    return table.text(options_.width);
  }

  Table usage_table(std::vector<Table::Column> columns) const {
    for (const std::string& heading : Row{"TFLOP/s", "GB/s", "MFU", sm_heading()}) columns.push_back({heading});
    if (has_counters()) columns.insert(columns.end(), {{"tensor"}, {"DRAM"}});
    columns.insert(columns.end(), {{has_counters() ? "occ." : "occ. est."}, {"bound", Style::kWord}});
    return Table(std::move(columns));
  }

  Row with_usage(Row row, const Usage& usage) const {
    row.insert(row.end(), {rate(usage.flops_per_second(), 1e12), rate(usage.bytes_per_second(), 1e9),
                           as_percent(usage.mfu), sm_cell(usage)});
    if (has_counters()) {
      row.insert(row.end(),
                 {as_percent(usage.measured[Activity::kTensor]), as_percent(usage.measured[Activity::kDram])});
    }
    row.push_back(as_percent(has_counters() ? usage.measured[Activity::kOccupancy] : usage.occupancy_estimated));
    row.emplace_back(bound_name(usage).value_or("n/a"));
    return row;
  }

  std::string layer_tree() const {
    Table table = usage_table({{"Layer, with all below it", Style::kProse}, {"forward"}, {"backward"}});
    std::vector<std::size_t> depths;
    for (const Layer& layer : result_.layers) {
      depths.push_back(layer.parent ? depths[*layer.parent] + 1 : 0);
      const std::string above = layer.parent ? result_.layers[*layer.parent].name + '.' : "";
      std::string name =
          std::string(2 * depths.back(), ' ') + layer.name.substr(layer.name.starts_with(above) ? above.size() : 0);
      if (layer.instances > 1) name += formatted(" x{}", layer.instances);
      table.add(with_usage({name, as_time(layer.total.forward_us), as_time(layer.total.backward_us)}, layer.total));
    }
    return table.text(options_.width);
  }

  std::string kernels() const {
    Table table = usage_table({{"Kernel", Style::kProse}, {"count"}, {"time"}});
    for (std::size_t index = 0; index < std::min(kFullKernels, result_.kernels.size()); ++index) {
      const analysis::Kernel& kernel = result_.kernels[index];
      table.add(with_usage({analysis::short_kernel_name(kernel.name),
                            formatted("{:.0f}", std::ceil(kernel.usage.count)), as_time(kernel.usage.time_us)},
                           kernel.usage));
    }
    std::string text = table.text(options_.width);
    if (result_.kernels.size() > kFullKernels) {
      text += formatted("{} more are in --json and --csv.\n", result_.kernels.size() - kFullKernels);
    }
    if (has_counters()) {
      text += formatted("~ marks kernels that are too short for counters sampled every {}.\n",
                        as_time(result_.counter_period_us));
    }
    return text;
  }

  std::string opportunities() const {
    if (result_.opportunities.empty()) return result_.fp8_saving_us ? '\n' + fp8_estimate() : "";
    std::vector<Table::Column> columns{{"Fuse", Style::kWord}, {"saves"}, {"in", Style::kName}, {"ops", Style::kProse}};
    if (options_.is_full) columns.insert(columns.end(), {{"kernels"}, {"becomes", Style::kWord}});
    Table table(std::move(columns));
    std::size_t left = options_.is_full ? result_.opportunities.size() : kShortOpportunities;
    for (const analysis::Opportunity& each : result_.opportunities) {
      if (left-- == 0) break;
      table.add({std::string(info(each.kind).key), as_time(each.saving_us), each.layer, joined(each.chain, " "),
                 formatted("{:.0f}", each.kernels), std::string(info(each.kind).fused_op)});
    }
    if (!result_.predicted_step_us) return '\n' + table.text(options_.width);
    return '\n' + table.text(options_.width) +
           formatted("Estimate with all {} fused{}: step {}, MFU {}\n", result_.opportunities.size(),
                     result_.time_us(Cause::kProfiler) > 0 ? ", and no profiler" : "",
                     as_time(result_.predicted_step_us), as_percent(result_.predicted_mfu, 1)) +
           fp8_estimate();
  }

  std::string fp8_estimate() const {
    if (!result_.fp8_saving_us) return "";
    return formatted("FP8, which changes the maths, could save {} more\n", as_time(result_.fp8_saving_us));
  }

  const Result& result_;
  const TextOptions& options_;
};

}  // namespace

std::string as_text(const Result& result, const TextOptions& options) { return Page(result, options).text(); }

}  // namespace mfuse::report
