#include "kernels/support/status.h"

#include <array>
#include <cstdio>

namespace mfuse::kernels {
namespace {

thread_local std::array<char, 256> last_error{};

mfuse_status fail(mfuse_status status, const char* message) noexcept {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
  return status;
}

}  // namespace

mfuse_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return fail(MFUSE_BAD_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return fail(MFUSE_CUDA_ERROR, error.what());
  }
}

}  // namespace mfuse::kernels

const char* mfuse_last_error() { return mfuse::kernels::last_error.data(); }
