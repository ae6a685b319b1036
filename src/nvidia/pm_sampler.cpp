#include "nvidia/pm_sampler.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "nvidia/cuda_driver.h"
#include "nvidia/pm_metrics.h"

namespace mfuse::nvidia {
namespace {

using Clock = std::chrono::steady_clock;

// The system clock varies, around this rate.
constexpr double kSystemCyclesPerNs = 1.2;

bool has_time_trigger(std::string_view chip) { return chip != "GA100" && !chip.starts_with("TU"); }

}  // namespace

class PmSampler::Session {
 public:
  explicit Session(Options options)
      : period_(options.period),
        most_samples_(options.most_samples),
        cupti_(start_cuda_driver()),
        chip_(chip_of(cupti_, options.device)),
        metrics_(cupti_, chip_, std::move(options.metrics)) {
    enable(options.device);
    configure(options.period, options.buffer_bytes);
  }

  ~Session() {
    auto params = MFUSE_CUPTI_PARAMS(PmSampling_Stop, .pPmSamplingObject = sampler_.get());
    if (is_running_) cupti_.cuptiPmSamplingStop(&params);
  }

  void start() {
    waiting_since_ = Clock::now();
    cupti_.call(cupti_.cuptiPmSamplingStart, MFUSE_CUPTI_PARAMS(PmSampling_Start, .pPmSamplingObject = sampler_.get()));
    is_running_ = true;
    last_end_.reset();
  }

  void stop() {
    if (!std::exchange(is_running_, false)) return;
    cupti_.call(cupti_.cuptiPmSamplingStop, MFUSE_CUPTI_PARAMS(PmSampling_Stop, .pPmSamplingObject = sampler_.get()));
    stopped_at_ = Clock::now();
  }

  bool decode(const std::function<void(const PmSample&)>& take) {
    prepare_image();
    auto params = MFUSE_CUPTI_PARAMS(PmSampling_DecodeData, .pPmSamplingObject = sampler_.get(),
                                     .pCounterDataImage = image_.data(), .counterDataImageSize = image_.size());
    const CUptiResult status = cupti_.cuptiPmSamplingDecodeData(&params);
    // An overflow is told in either of two ways.
    if (status == CUPTI_ERROR_OUT_OF_MEMORY) return false;
    cupti_.check(status, cupti_.cuptiPmSamplingDecodeData.name());
    hand_over(take);
    const bool was_full = params.decodeStopReason == CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL;
    return params.overflow == 0 && !was_full;
  }

  std::uint64_t timestamp() const {
    std::uint64_t now = 0;
    cupti_.check(cupti_.cuptiGetTimestamp(&now), cupti_.cuptiGetTimestamp.name());
    return now;
  }

 private:
  void enable(std::size_t device) {
    const auto enabled =
        cupti_.call(cupti_.cuptiPmSamplingEnable, MFUSE_CUPTI_PARAMS(PmSampling_Enable, .deviceIndex = device));
    sampler_ = {enabled.pPmSamplingObject, [this](CUpti_PmSampling_Object* sampler) {
                  auto params = MFUSE_CUPTI_PARAMS(PmSampling_Disable, .pPmSamplingObject = sampler);
                  cupti_.cuptiPmSamplingDisable(&params);
                }};
  }

  void configure(std::chrono::nanoseconds period, std::size_t buffer_bytes) {
    const bool by_time = has_time_trigger(chip_.name);
    auto params = MFUSE_CUPTI_PARAMS(
        PmSampling_SetConfig, .pPmSamplingObject = sampler_.get(), .configSize = metrics_.schedule().size(),
        .pConfig = metrics_.schedule().data(), .hardwareBufferSize = buffer_bytes,
        .samplingInterval = static_cast<std::uint64_t>(period.count() * (by_time ? 1 : kSystemCyclesPerNs)),
        .triggerMode = by_time ? CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL
                               : CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL);
    CUptiResult status = cupti_.cuptiPmSamplingSetConfig(&params);
    if (status == CUPTI_ERROR_INVALID_PARAMETER) {
      // The first releases know the struct without its last field, which we leave at its default.
      params.structSize = CUPTI_PROFILER_STRUCT_SIZE(CUpti_PmSampling_SetConfig_Params, triggerMode);
      status = cupti_.cuptiPmSamplingSetConfig(&params);
    }
    cupti_.check(status, cupti_.cuptiPmSamplingSetConfig.name());
  }

  // The image must hold every waiting sample: those that follow a full image come back without their times.
  void prepare_image() {
    const Clock::time_point until = is_running_ ? Clock::now() : stopped_at_;
    const auto waiting = (until - std::exchange(waiting_since_, until)) / period_;
    constexpr int kSpare = 256;
    const std::int64_t margin = kSpare + waiting / (has_time_trigger(chip_.name) ? 50 : 2);
    const auto needed = static_cast<std::uint32_t>(std::min<std::int64_t>(waiting + margin, most_samples_));
    if (needed > image_samples_) {
      const auto size =
          cupti_.call(cupti_.cuptiPmSamplingGetCounterDataSize,
                      MFUSE_CUPTI_PARAMS(PmSampling_GetCounterDataSize, .pPmSamplingObject = sampler_.get(),
                                         .pMetricNames = metrics_.names().data(), .numMetrics = metrics_.names().size(),
                                         .maxSamples = needed));
      std::vector<std::uint8_t>().swap(image_);  // Freed first, as it may be large.
      image_.resize(size.counterDataSize);
      image_samples_ = needed;
    }
    cupti_.call(cupti_.cuptiPmSamplingCounterDataImageInitialize,
                MFUSE_CUPTI_PARAMS(PmSampling_CounterDataImage_Initialize, .pPmSamplingObject = sampler_.get(),
                                   .counterDataSize = image_.size(), .pCounterData = image_.data()));
  }

  void hand_over(const std::function<void(const PmSample&)>& take) {
    const auto contents =
        cupti_.call(cupti_.cuptiPmSamplingGetCounterDataInfo,
                    MFUSE_CUPTI_PARAMS(PmSampling_GetCounterDataInfo, .pCounterDataImage = image_.data(),
                                       .counterDataImageSize = image_.size()));
    for (std::size_t index = 0; index < contents.numCompletedSamples; ++index) {
      const auto times =
          cupti_.call(cupti_.cuptiPmSamplingCounterDataGetSampleInfo,
                      MFUSE_CUPTI_PARAMS(PmSampling_CounterData_GetSampleInfo, .pPmSamplingObject = sampler_.get(),
                                         .pCounterDataImage = image_.data(), .counterDataImageSize = image_.size(),
                                         .sampleIndex = index));
      const std::uint64_t end = times.endTimestamp;
      if (end <= last_end_.value_or(0)) continue;  // Stopping leaves empty samples from an earlier time.
      const std::optional<std::uint64_t> last_end = std::exchange(last_end_, end);
      // The first sample has no real start, and no other may reach back over the one before it.
      if (!last_end) continue;
      const std::uint64_t start = std::max(times.startTimestamp, *last_end);
      if (start < end) take({start, end, metrics_.evaluate(image_, index)});
    }
  }

  std::chrono::nanoseconds period_;
  std::uint32_t most_samples_;
  std::uint32_t image_samples_ = 0;
  Clock::time_point waiting_since_;
  Clock::time_point stopped_at_;
  Cupti cupti_;
  Chip chip_;
  PmMetrics metrics_;
  std::vector<std::uint8_t> image_;
  std::unique_ptr<CUpti_PmSampling_Object, std::function<void(CUpti_PmSampling_Object*)>> sampler_;
  bool is_running_ = false;
  std::optional<std::uint64_t> last_end_;
};

PmSampler::PmSampler(Options options) : session_(std::make_unique<Session>(std::move(options))) {}
PmSampler::~PmSampler() = default;

void PmSampler::start() { session_->start(); }
void PmSampler::stop() { session_->stop(); }
bool PmSampler::decode(const std::function<void(const PmSample&)>& take) { return session_->decode(take); }
std::uint64_t PmSampler::timestamp() const { return session_->timestamp(); }

}  // namespace mfuse::nvidia
