// What the C API calls. The emulator has plain loops under the same names.
#pragma once

#include "kernels/sm90/attention/problem.h"

namespace mfuse::kernels::attention {

constexpr std::int64_t kForwardWorkspaceBytes = 128;
std::int64_t backward_workspace_bytes(const Sizes& sizes);

void forward(const Problem& problem, void* workspace, void* stream);
void backward(const Problem& problem, void* memory, void* stream);

}  // namespace mfuse::kernels::attention
