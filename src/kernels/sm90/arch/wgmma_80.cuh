// wgmma with 80 columns. CuTe keeps it in a header that takes seconds to compile, so only its users include that.
#pragma once

#include "kernels/sm90/arch/wgmma.cuh"
// It relies on the header above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace mfuse::kernels::sm90 {

MFUSE_WGMMA(80)

}  // namespace mfuse::kernels::sm90
