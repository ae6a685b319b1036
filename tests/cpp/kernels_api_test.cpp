// Bad arguments are refused before anything is launched, so these tests need no GPU and pass host pointers.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <thread>

#include "mfuse/heads.h"
#include "mfuse/kernels.h"
#include "mfuse/log_probs.h"
#include "mfuse/modulation.h"
#include "mfuse/output_gate.h"

namespace {

alignas(16) std::array<float, 64> memory{};
constexpr std::int64_t kRows = 2;
constexpr std::int64_t kWidth = 8;

mfuse_tensor matrix(std::int64_t dtype = MFUSE_FLOAT32) {
  return {.data = memory.data(), .dtype = dtype, .stride = {0, 0, kWidth}};
}

template <class Args>
Args sized() {
  Args args{};
  args.size = sizeof(Args);
  if constexpr (requires { args.shape; }) {
    args.shape[0] = args.shape[1] = 1;
    args.shape[2] = kRows;
    args.shape[3] = kWidth;
  }
  return args;
}

testing::AssertionResult refused(mfuse_status status, std::string_view words) {
  const std::string_view message = mfuse_last_error();
  if (status == MFUSE_BAD_ARGUMENT && message.find(words) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ", message \"" << message << '"';
}

template <class Args>
void expect_struct_checked(mfuse_status (*function)(const Args*, void*)) {
  EXPECT_TRUE(refused(function(nullptr, nullptr), "args"));
  const Args unsized{};
  EXPECT_TRUE(refused(function(&unsized, nullptr), "size"));
}

TEST(KernelArguments, EveryFunctionRefusesANullOrUnsizedStruct) {
  expect_struct_checked(mfuse_norm_forward);
  expect_struct_checked(mfuse_norm_backward);
  expect_struct_checked(mfuse_modulation_forward);
  expect_struct_checked(mfuse_modulation_backward);
  expect_struct_checked(mfuse_output_gate_forward);
  expect_struct_checked(mfuse_output_gate_backward);
  expect_struct_checked(mfuse_softmax_forward);
  expect_struct_checked(mfuse_softmax_backward);
  expect_struct_checked(mfuse_activation_forward);
  expect_struct_checked(mfuse_activation_backward);
  expect_struct_checked(mfuse_join_columns);
  expect_struct_checked(mfuse_rope);
  expect_struct_checked(mfuse_normed_rope_forward);
  expect_struct_checked(mfuse_normed_rope_backward);
  expect_struct_checked(mfuse_partial_rope);
  expect_struct_checked(mfuse_qk_norm_forward);
  expect_struct_checked(mfuse_qk_norm_backward);
  expect_struct_checked(mfuse_join_heads_forward);
  expect_struct_checked(mfuse_join_heads_backward);
  expect_struct_checked(mfuse_cross_entropy);
  expect_struct_checked(mfuse_log_probs_forward);
  expect_struct_checked(mfuse_log_probs_backward);
  expect_struct_checked(mfuse_rescale);
  expect_struct_checked(mfuse_gradient_norm);
  expect_struct_checked(mfuse_adamw);
}

TEST(KernelArguments, ShapesHaveLimits) {
  auto args = sized<mfuse_norm_forward_args>();
  args.shape[0] = -1;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "negative size"));
  args.shape[0] = args.shape[1] = 1 << 15;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "2^31 rows"));
  args.shape[1] = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "2^31 rows"));
  args.shape[1] = 1;
  args.shape[3] = 1 << 30;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "2^30 columns"));
}

TEST(KernelArguments, ZeroRowsNeedNoTensorsAndNoGpu) {
  auto norm = sized<mfuse_norm_forward_args>();
  auto softmax = sized<mfuse_softmax_args>();
  auto activation = sized<mfuse_activation_args>();
  norm.shape[2] = softmax.shape[2] = activation.shape[2] = 0;
  EXPECT_EQ(mfuse_norm_forward(&norm, nullptr), MFUSE_OK);
  EXPECT_EQ(mfuse_softmax_forward(&softmax, nullptr), MFUSE_OK);
  EXPECT_EQ(mfuse_activation_forward(&activation, nullptr), MFUSE_OK);
}

TEST(KernelArguments, NormForwardNamesWhatIsMissingOrMistyped) {
  auto args = sized<mfuse_norm_forward_args>();
  args.formula.kind = MFUSE_LAYER_NORM;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "x is required"));
  args.x = matrix();
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "out is required"));
  args.residual = matrix(MFUSE_BOOL);
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "residual must be float32"));
}

TEST(KernelArguments, OutputRowsMustBeEvenlySpaced) {
  auto args = sized<mfuse_norm_forward_args>();
  args.shape[1] = 2;
  args.x = args.sum = matrix();
  args.sum.stride[1] = 3 * kWidth;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "sum must have evenly spaced rows"));
}

TEST(KernelArguments, TheNormFormulaIsChecked) {
  auto args = sized<mfuse_norm_backward_args>();
  args.formula.kind = MFUSE_RMS_NORM + 1;
  EXPECT_TRUE(refused(mfuse_norm_backward(&args, nullptr), "formula.kind"));
  args.formula.kind = MFUSE_RMS_NORM;
  args.formula.eps = -1;
  EXPECT_TRUE(refused(mfuse_norm_backward(&args, nullptr), "eps"));
  args.formula.eps = 0;
  EXPECT_TRUE(refused(mfuse_norm_backward(&args, nullptr), "statistics are required"));
}

TEST(KernelArguments, DropoutNeedsAProbabilityAndASeed) {
  auto args = sized<mfuse_norm_forward_args>();
  for (const double p : {-0.1, 1.1, std::numeric_limits<double>::quiet_NaN()}) {
    args.dropout.p = p;
    EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "dropout.p must be"));
  }
  args.dropout.p = 0.5;
  EXPECT_TRUE(refused(mfuse_norm_forward(&args, nullptr), "dropout.seed"));
}

TEST(KernelArguments, Softmax) {
  auto args = sized<mfuse_softmax_args>();
  EXPECT_TRUE(refused(mfuse_softmax_forward(&args, nullptr), "out is required"));
  args.out = matrix();
  EXPECT_TRUE(refused(mfuse_softmax_forward(&args, nullptr), "scores is required"));
  args.scores = args.mask = matrix();
  EXPECT_TRUE(refused(mfuse_softmax_forward(&args, nullptr), "mask must be bool"));
  EXPECT_TRUE(refused(mfuse_softmax_backward(&args, nullptr), "out_grad"));
}

TEST(KernelArguments, Activation) {
  auto args = sized<mfuse_activation_args>();
  EXPECT_TRUE(refused(mfuse_activation_forward(&args, nullptr), "x and out are required"));
  args.x = args.out = args.out_grad = args.x_grad = matrix();
  args.up = matrix(MFUSE_BFLOAT16);
  EXPECT_TRUE(refused(mfuse_activation_forward(&args, nullptr), "one type"));
  EXPECT_TRUE(refused(mfuse_activation_backward(&args, nullptr), "up and its gradients"));
  args.activation = MFUSE_RELU_SQUARED + 1;
  EXPECT_TRUE(refused(mfuse_activation_forward(&args, nullptr), "not a known activation"));
}

TEST(KernelArguments, Join) {
  auto args = sized<mfuse_join_args>();
  args.widths[0] = kWidth / 2;
  EXPECT_TRUE(refused(mfuse_join_columns(&args, nullptr), "parts lacks a matrix"));
  args.parts[0] = matrix();
  EXPECT_TRUE(refused(mfuse_join_columns(&args, nullptr), "add up to shape[3]"));
}

TEST(KernelArguments, Rope) {
  auto args = sized<mfuse_rope_args>();
  for (const std::int64_t width : {std::int64_t{0}, kWidth - 1, kWidth + 2}) {
    args.rotary_width = width;
    EXPECT_TRUE(refused(mfuse_rope(&args, nullptr), "rotary_width must be even"));
  }
  args.rotary_width = kWidth;
  EXPECT_TRUE(refused(mfuse_rope(&args, nullptr), "table_width"));
  args.table_width = kWidth;
  EXPECT_TRUE(refused(mfuse_rope(&args, nullptr), "cos, sin and out are required"));
  args.x = args.cos = args.sin = matrix();
  args.out = matrix(MFUSE_FLOAT16);
  EXPECT_TRUE(refused(mfuse_rope(&args, nullptr), "x and out must have one type"));
}

TEST(KernelArguments, PartialRope) {
  auto args = sized<mfuse_partial_rope_args>();
  args.rotary_width = args.table_width = kWidth - 2;
  for (const std::int64_t start : {-1, 3}) {
    args.rotary_start = start;
    EXPECT_TRUE(refused(mfuse_partial_rope(&args, nullptr), "rotary_start"));
  }
  args.rotary_start = 2;
  args.regroups = args.interleaved = 1;
  EXPECT_TRUE(refused(mfuse_partial_rope(&args, nullptr), "regroups excludes interleaved"));
  args.interleaved = 0;
  args.x = args.cos = args.sin = args.out = matrix();
  EXPECT_TRUE(refused(mfuse_partial_rope(&args, nullptr), "cannot be regrouped in place"));
}

TEST(KernelArguments, JoinHeads) {
  auto args = sized<mfuse_join_heads_args>();
  for (const std::int64_t width : {std::int64_t{0}, kWidth}) {
    args.shared_width = width;
    EXPECT_TRUE(refused(mfuse_join_heads_forward(&args, nullptr), "shared_width"));
  }
  args.own = args.shared = args.joined = matrix();
  args.shared_width = 2;
  EXPECT_TRUE(refused(mfuse_join_heads_backward(&args, nullptr), "16-byte aligned"));
}

TEST(KernelArguments, CrossEntropy) {
  auto args = sized<mfuse_cross_entropy_args>();
  args.classes = kWidth + 1;
  EXPECT_TRUE(refused(mfuse_cross_entropy(&args, nullptr), "classes"));
  args.classes = kWidth;
  args.label_smoothing = 2;
  EXPECT_TRUE(refused(mfuse_cross_entropy(&args, nullptr), "label_smoothing"));
  args.label_smoothing = 0;
  args.logits = matrix();
  args.logits.data = &memory[1];
  EXPECT_TRUE(refused(mfuse_cross_entropy(&args, nullptr), "aligned"));
}

TEST(KernelArguments, Rescale) {
  auto args = sized<mfuse_rescale_args>();
  args.count = -1;
  EXPECT_TRUE(refused(mfuse_rescale(&args, nullptr), "count is negative"));
  args.count = 1;
  EXPECT_TRUE(refused(mfuse_rescale(&args, nullptr), "values and factor are required"));
}

TEST(KernelArguments, GradientNorm) {
  auto args = sized<mfuse_gradient_norm_args>();
  EXPECT_TRUE(refused(mfuse_gradient_norm(&args, nullptr), "norm and workspace are required"));
  args.parameter_count = 1;
  EXPECT_TRUE(refused(mfuse_gradient_norm(&args, nullptr), "parameters is null"));
}

TEST(KernelArguments, AdamWChecksEveryParameterAndItsConstants) {
  float* data = memory.data();
  const mfuse_parameter complete{data, data, data, data, nullptr, data, kWidth, MFUSE_FLOAT32};
  std::array parameters{complete, complete};
  auto args = sized<mfuse_adamw_args>();
  args.parameters = parameters.data();
  args.parameter_count = parameters.size();

  parameters[1].exp_avg = nullptr;
  EXPECT_TRUE(refused(mfuse_adamw(&args, nullptr), "exp_avg"));
  parameters[1].step = nullptr;
  EXPECT_TRUE(refused(mfuse_adamw(&args, nullptr), "no step"));
  parameters[1].grad = nullptr;
  EXPECT_TRUE(refused(mfuse_adamw(&args, nullptr), "no grad"));
  parameters[1] = complete;
  args.norm = data;
  EXPECT_TRUE(refused(mfuse_adamw(&args, nullptr), "max_norm"));
  args.beta2 = 1;
  EXPECT_TRUE(refused(mfuse_adamw(&args, nullptr), "betas"));
}

TEST(WorkspaceBytes, IsNegativeForABadWidth) {
  EXPECT_LT(mfuse_workspace_bytes(-1), 0);
  EXPECT_TRUE(refused(MFUSE_BAD_ARGUMENT, "negative width"));
}

TEST(CheckDevice, PassesOrSaysWhyNot) {
  mfuse_status status = MFUSE_OK;
  std::string message;
  std::thread([&] {
    status = mfuse_check_device();
    message = mfuse_last_error();
  }).join();
  EXPECT_NE(status, MFUSE_BAD_ARGUMENT);
  EXPECT_EQ(message.empty(), status == MFUSE_OK) << message;
}

TEST(LastError, BelongsToOneThread) {
  auto args = sized<mfuse_rescale_args>();
  args.count = -1;
  const mfuse_status status = mfuse_rescale(&args, nullptr);
  std::thread([] { EXPECT_TRUE(refused(mfuse_rope(nullptr, nullptr), "args")); }).join();
  EXPECT_TRUE(refused(status, "count is negative"));
}

}  // namespace
