#include <mutex>
#include <string>

#include "kernels/replay/api.h"
#include "kernels/support/status.h"

namespace mfuse::kernels {
namespace {

constexpr int kBiasPointer = 8;  // CUBLASLT_MATMUL_DESC_BIAS_POINTER

void check_cublas(int status) {
  if (status != 0) throw std::runtime_error("cuBLASLt failed with status " + std::to_string(status));
}

void multiply(const Product& p, void* stream) {
  static std::mutex bias_mutex;  // the bias's address is part of a description that threads share
  std::unique_lock lock(bias_mutex, std::defer_lock);
  if (p.bias != nullptr) {
    lock.lock();
    check_cublas(p.set_attribute(p.operation, kBiasPointer, static_cast<const void*>(&p.bias), sizeof(p.bias)));
  }
  const float one = 1;
  const float kept = p.accumulates != 0 ? 1 : 0;
  // cuBLAS is column-major, and so computes the transposed product.
  check_cublas(p.matmul(p.handle, p.operation, &one, p.right, p.right_layout, p.left, p.left_layout, &kept, p.result,
                        p.result_layout, p.result, p.result_layout, p.algorithm.data(), p.workspace,
                        static_cast<std::size_t>(p.workspace_bytes), stream));
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_replay_product(const mfuse::kernels::Product* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::multiply(checked, stream); });
}
