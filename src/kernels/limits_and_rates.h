// What each kernel takes, where it is worth running, and how fast it is. The Python package decides by these numbers
// what to launch, and the analyser predicts by them what fusing would save.
//
// scripts/generate_bindings.py reads this file as C, and copies the whole numbers into python/mfuse/_runtime/limits.py.
#pragma once

#include "mfuse/kernels.h"

#ifdef __cplusplus
namespace mfuse::limits {
#endif

// Every op takes fewer rows and columns than these.
constexpr int64_t kRowLimit = 2147483648;
constexpr int64_t kColumnLimit = 1073741824;

constexpr int kAttentionDtypes[] = {MFUSE_BFLOAT16, MFUSE_FLOAT16};
constexpr int kAttentionHeadMultiple = 8;
constexpr int kAttentionMaxHeadSize = 512;

constexpr int kQkNormDtypes[] = {MFUSE_BFLOAT16, MFUSE_FLOAT16};

// The GEMMs with epilogues. Two SMs share a square tile, and TMA takes rows on 16-byte boundaries.
constexpr int kGemmTile = 256;
constexpr int kGemmSmsPerTile = 2;
constexpr int kGemmWidthMultiple = 8;
constexpr int kHopperSms = 132;  // An H100 SXM's, for where the GPU is not known.

// The tiles have one size, so a last wave that is nearly empty can waste more than the MLP's epilogues save.
constexpr int kMlpEpilogueDtypes[] = {MFUSE_BFLOAT16, MFUSE_FLOAT16};
constexpr int kMlpEpilogueMinElements = 1 << 22;  // Of the hidden values. Fewer leave SMs without a tile.
constexpr int kMlpEpilogueSavedDepth = 600;       // They save about as much as so many columns of K cost.

constexpr int kExpertsDtypes[] = {MFUSE_BFLOAT16, MFUSE_FLOAT16};

// A GEMM's gain from FP8 grows with its weight's area and the casts' cost with its sides. Below this they are about
// even.
constexpr int kFp8MinSide = 2048;

// Of the delta rule's state, forward: a token reads it with its key, writes it, and reads it with its query.
constexpr int kDeltaFlopsPerElement = 6;

// The loss takes the tokens in at least two even chunks, each a multiple of kLossChunkMultiple.
constexpr int kLossChunkTokens = 4096;  // At most.
constexpr int kLossChunkMultiple = 128;
// Unlabelled rows are left out if that saves this many multiply-adds in each GEMM, which pays for the launches it
// takes.
constexpr int64_t kLossLeastSkippedWork = 17179869184;
constexpr int kVocabularyMultiple = 128;  // cuBLAS is seven times slower at 50257 classes than when padded to this.

// The counts are those of one chunk. fp16 lacks the range for the exponentials.
constexpr int kLmHeadEpilogueDtypes[] = {MFUSE_BFLOAT16};
constexpr int kLmHeadEpilogueMinRows = 1024;
constexpr int kLmHeadEpilogueMinLogits = 1 << 24;
constexpr int kLmHeadEpilogueMaxDepth = 4096;

// The rates were measured on an H100.
constexpr double kCopyShare = 0.9;        // Of the datasheet's bandwidth.
constexpr double kKernelShare = 0.875;    // Of a copy's.
constexpr double kSustainedShare = 0.71;  // Of the peak: 700 of 989 TFLOP/s, at the power limit.
constexpr double kEpilogueShare = 0.25;   // Of the time of a kernel that does the same.
constexpr double kShortestKernelNs = 2500;
constexpr double kFp8SpeedUp = 1.8;  // Of a large GEMM with per-tensor scales.
constexpr double kFp8CastBytes = 6;  // For an element: its maximum is found, and then both layouts are written.

// These are from the fused steps of the reference jobs on an H200.
constexpr double kInductorShare = 0.65;  // Of our kernels' rate: its gradients' sums take passes of their own.
constexpr double kExpertsShare = 0.53;   // Of the peak. Each expert's last tile is part empty, and rows are gathered.
constexpr double kExpertsKernels = 5;    // Of the forward pass.

// Attention that our kernel does not take runs as SDPA, whose operands must then be copied.
constexpr double kDenseMaskCost = 1.4;  // Against the same scores without a mask.
constexpr double kSdpaCopyPasses = 12;  // Over the queries' bytes, to add sinks or lay out a window's blocks.
constexpr double kWindowBlockMultiple = 128;
// Sinks widen the heads and make the length odd. cuDNN then takes 20 ms on an H100 where its rates below give 7.5.
constexpr double kSinkColumns = 8;
constexpr double kSinkCost = 2.5;

// The gated delta rule in our kernels: as many bytes as could be moved in their time, for each element of the values.
constexpr double kDeltaForwardBytes = 28;
constexpr double kDeltaBackwardBytes = 62;
constexpr double kDeltaOurKernels = 4;  // Of the forward pass, with the convolution and the gates.

// Elsewhere it runs on PyTorch's kernels. Its backward pass then repeats the forward pass.
constexpr double kDeltaChunk = 64;
constexpr double kDeltaGemmShare = 0.39;   // Of the fp32 peak without tensor cores, as its matrices are small.
constexpr double kDeltaPasses = 350;       // Over an fp32 tensor of the values' size, forward and backward.
constexpr double kDeltaKernels = 110;      // Of the forward pass, beside two for each chunk.
constexpr double kDeltaLaunchCost = 1.15;  // To the host, against the unfused step's mean: more of them are cuBLAS's.

// Causal flash attention reaches `limit * length / (length + half_length)` of the peak.
typedef struct {
  double forward_limit, backward_limit, forward_half_length, backward_half_length;
} AttentionRate;

// Heads of up to 64 columns, then wider ones; each without dropout, then with it.
constexpr AttentionRate kOurAttention[2][2] = {{{0.54, 0.57, 600, 600}, {0.38, 0.49, 600, 600}},
                                               {{0.73, 0.64, 600, 600}, {0.57, 0.60, 600, 600}}};
constexpr AttentionRate kCudnnAttention[2][2] = {{{0.44, 0.465, 300, 1000}, {0.19, 0.35, 300, 1000}},
                                                 {{0.585, 0.56, 300, 1000}, {0.30, 0.495, 300, 1000}}};

#ifdef __cplusplus
}  // namespace mfuse::limits
#endif
