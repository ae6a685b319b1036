#include "mfuse/roofline.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double teraflops(const char* device_name, const char* dtype = "bf16") {
  return mfuse_peak_flops(device_name, dtype) / 1e12;
}

TEST(PeakFlops, IsTheDenseFigureForEachDtype) {
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 80GB HBM3", "bf16"), 989.4);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 80GB HBM3", "fp16"), 989.4);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 80GB HBM3", "tf32"), 494.7);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 80GB HBM3", "fp32"), 66.9);
}

TEST(PeakFlops, TellsSimilarNamesApart) {
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 PCIe"), 756);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H100 NVL"), 835);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H20"), 148);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA H200"), 989.4);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA A10"), 125);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA L4"), 121);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA L40"), 181);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA L40S"), 362);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA B200"), 2250);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA GB200"), 2500);
}

TEST(PeakFlops, IgnoresBrandMemorySizeCaseAndPunctuation) {
  for (const char* name : {"NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe", " a100 "}) {
    EXPECT_DOUBLE_EQ(teraflops(name), 312) << name;
  }
  EXPECT_DOUBLE_EQ(teraflops("h100-sxm"), 989.4);
  EXPECT_DOUBLE_EQ(teraflops("NVIDIA GeForce RTX 4090"), 165.2);
}

TEST(PeakFlops, NeverBorrowsTheFigureOfASibling) {
  for (const char* name :
       {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A10G",
        "NVIDIA GeForce RTX 4090 D", "NVIDIA RTX A1000", "NVIDIA H100", "NVIDIA", "", "gb", "显卡"}) {
    EXPECT_TRUE(std::isnan(teraflops(name))) << name;
  }
}

TEST(PeakFlops, IsUnknownForAMissingFigureOrArgument) {
  EXPECT_TRUE(std::isnan(teraflops("NVIDIA H20", "fp32")));
  EXPECT_TRUE(std::isnan(teraflops("a100", "int3")));
  EXPECT_TRUE(std::isnan(teraflops("a100", nullptr)));
  EXPECT_TRUE(std::isnan(teraflops(nullptr)));
}

TEST(FlopsPerToken, CountsWeightsAndAttention) {
  EXPECT_DOUBLE_EQ(mfuse_flops_per_token(1000, 2, 3, 5, 7), 6000 + 2520);
  EXPECT_DOUBLE_EQ(mfuse_flops_per_token(1000, 0, 0, 0, 0), 6000);
}

TEST(FlopsPerToken, IsUnknownForAnImpossibleShape) {
  EXPECT_TRUE(std::isnan(mfuse_flops_per_token(0, 2, 3, 5, 7)));
  EXPECT_TRUE(std::isnan(mfuse_flops_per_token(kNan, 2, 3, 5, 7)));
  EXPECT_TRUE(std::isnan(mfuse_flops_per_token(1000, -2, -3, 5, 7)));
}

TEST(Mfu, ReproducesThePalmPaper) {
  const double peak = 6144 * 275e12;
  EXPECT_NEAR(mfuse_mfu(238.3e3, mfuse_flops_per_token(540e9, 118, 48, 256, 2048), peak), 0.462, 0.0005);
  EXPECT_NEAR(mfuse_mfu(238.3e3, mfuse_flops_per_token(540e9, 0, 0, 0, 0), peak), 0.457, 0.0005);
}

TEST(Mfu, IsZeroOnlyForAStalledJob) {
  EXPECT_EQ(mfuse_mfu(0, 1e9, 1e15), 0);
  EXPECT_TRUE(std::isnan(mfuse_mfu(1e5, 1e9, mfuse_peak_flops("no such GPU", "bf16"))));
  EXPECT_TRUE(std::isnan(mfuse_mfu(1e5, 1e9, kInfinity)));
  EXPECT_TRUE(std::isnan(mfuse_mfu(1e5, 1e9, 0)));
  EXPECT_TRUE(std::isnan(mfuse_mfu(1e5, 0, 1e15)));
  EXPECT_TRUE(std::isnan(mfuse_mfu(-1, 1e9, 1e15)));
}

}  // namespace
