#include "kernels/replay/graph_cache.h"

#include "kernels/support/device.cuh"

namespace mfuse::kernels {
namespace {

constexpr std::int64_t kCallsRemembered = 512;
// Beyond the first ones, each capture must have been earned by replays: addresses may never settle.
constexpr std::int64_t kFreeCaptures = 256;
constexpr std::int64_t kReplaysPerCapture = 64;

// Keeps this thread's calls from invalidating a capture that the user has under way.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { exchange(); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode(RelaxedCaptureMode&&) = delete;
  RelaxedCaptureMode& operator=(RelaxedCaptureMode&&) = delete;
  ~RelaxedCaptureMode() { exchange(); }

 private:
  void exchange() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&other_)); }

  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

// A GPU that still has work queued is not waiting for the host, and a graph would gain it nothing.
bool has_run_dry(cudaStream_t stream) {
  const RelaxedCaptureMode relaxed;
  return cudaStreamQuery(stream) == cudaSuccess;
}

// Null on failure, after which nothing has run: launching directly then succeeds, or reports the cause.
Graph capture(const Enqueue& enqueue) {
  const RelaxedCaptureMode relaxed;
  cudaStream_t stream = nullptr;  // the caller's may be the default stream, which cannot capture
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess) return nullptr;
  bool is_whole = cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess;
  try {
    if (is_whole) enqueue(stream);
  } catch (const std::exception&) {
    is_whole = false;
  }
  cudaGraph_t captured = nullptr;
  cudaGraphExec_t graph = nullptr;
  is_whole = cudaStreamEndCapture(stream, &captured) == cudaSuccess && is_whole;
  is_whole = is_whole && cudaGraphInstantiate(&graph, captured, 0) == cudaSuccess;
  if (captured != nullptr) static_cast<void>(cudaGraphDestroy(captured));
  static_cast<void>(cudaStreamDestroy(stream));
  return Graph(is_whole ? graph : nullptr);
}

}  // namespace

void DestroyGraph::operator()(cudaGraphExec_t graph) const {
  const RelaxedCaptureMode relaxed;
  static_cast<void>(cudaGraphExecDestroy(graph));  // a launch that is still under way finishes first
}

bool GraphCache::can_afford_capture() const { return captures_ < kFreeCaptures + (replays_ / kReplaysPerCapture); }

bool GraphCache::launch(std::span<const std::int64_t> addresses, cudaStream_t stream, const Enqueue& enqueue) {
  if (has_failed_ || is_capturing(stream)) return false;
  if (++calls_ % kCallsRemembered == 0) {
    std::erase_if(entries_, [&](const auto& entry) { return entry.second.last_call + kCallsRemembered < calls_; });
  }
  const auto [found, is_new] = entries_.try_emplace({addresses.begin(), addresses.end()});
  Entry& entry = found->second;
  entry.last_call = calls_;
  if (entry.graph) {
    ++replays_;
  } else if (!is_new && can_afford_capture() && has_run_dry(stream)) {
    ++captures_;
    entry.graph = capture(enqueue);
    has_failed_ = !entry.graph;
  }
  if (entry.graph) check(cudaGraphLaunch(entry.graph.get(), stream));
  return static_cast<bool>(entry.graph);
}

}  // namespace mfuse::kernels
