// A C++ trainer's MFU, through the C API. It needs no GPU.
//   job_mfu h100-sxm 48000

#include <mfuse/roofline.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: job_mfu GPU TOKENS_PER_SECOND\n", stderr);
    return 2;
  }
  // A GPT with 1.3B weights in its products, and 24 layers of 16 heads of 128, on sequences of 2048 tokens.
  const double flops_per_token = mfuse_flops_per_token(1.3e9, 24, 16, 128, 2048);
  const double mfu = mfuse_mfu(std::strtod(argv[2], nullptr), flops_per_token, mfuse_peak_flops(argv[1], "bf16"));
  if (std::isnan(mfu)) {
    std::fputs("job_mfu: the GPU is not one of `mfuse mfu --list-gpus`, or the rate is negative\n", stderr);
    return 2;
  }
  std::printf("MFU %.1f%%\n", 100 * mfu);
}
