// CUDA graphs of one run of launches, by the addresses that it was given.
//
// A training loop's allocator soon hands each layer the same addresses in every step. The launches are then the same
// to the last bit, and a graph issues them for the host time of one. Other addresses are simply launched one by one.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace mfuse::kernels {

struct DestroyGraph {
  void operator()(cudaGraphExec_t graph) const;
};
using Graph = std::unique_ptr<CUgraphExec_st, DestroyGraph>;
using Enqueue = std::function<void(cudaStream_t)>;

class GraphCache {
 public:
  // Has the effect of `enqueue(stream)`, whose launches must depend on `addresses` alone. False if there is
  // no graph for them, and nothing was done.
  [[nodiscard]] bool launch(std::span<const std::int64_t> addresses, cudaStream_t stream, const Enqueue& enqueue);

  [[nodiscard]] std::int64_t replays() const { return replays_; }

 private:
  struct Entry {
    std::int64_t last_call = 0;
    Graph graph;
  };

  [[nodiscard]] bool can_afford_capture() const;

  std::map<std::vector<std::int64_t>, Entry> entries_;
  std::int64_t calls_ = 0;
  std::int64_t captures_ = 0;
  std::int64_t replays_ = 0;
  bool has_failed_ = false;
};

}  // namespace mfuse::kernels
