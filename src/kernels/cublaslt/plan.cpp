// cuBLASLt is column-major, and so sees a row-major matrix as its transpose. It is therefore asked for
// out^T = b^T @ a^T: its A is our b, its B is our a, and it transposes an operand that is stored column-major.
#include <cstdint>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/cublaslt/api.h"
#include "kernels/cublaslt/library.h"
#include "kernels/support/status.h"

using namespace mfuse::kernels;
using namespace mfuse::kernels::cublaslt;

namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Function<cublasStatus_t(Handle)>>;

template <class Handle, class Create, class... Arguments>
Owned<Handle> make(const Create& create, const Function<cublasStatus_t(Handle)>& destroy, Arguments... arguments) {
  Handle created = nullptr;
  call(create, &created, arguments...);
  return {created, destroy};
}

// cuBLASLt checks the size of `value` against the attribute's.
template <class Setter, class Descriptor, class Attribute, class Value>
void set(const Setter& setter, const Descriptor& descriptor, Attribute attribute, Value value) {
  call(setter, descriptor.get(), attribute, static_cast<const void*>(&value), sizeof(Value));
}

bool is_row_major(const mfuse_matrix_layout& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride >= matrix.columns;
}

bool is_fp8(const mfuse_matrix_layout& matrix) { return matrix.dtype == MFUSE_E4M3 || matrix.dtype == MFUSE_E5M2; }

cudaDataType data_type(std::int64_t dtype) {
  if (dtype == MFUSE_E4M3) return CUDA_R_8F_E4M3;
  if (dtype == MFUSE_E5M2) return CUDA_R_8F_E5M2;
  if (dtype == MFUSE_FLOAT32) return CUDA_R_32F;
  if (dtype == MFUSE_FLOAT16) return CUDA_R_16F;
  require(dtype == MFUSE_BFLOAT16, "a matrix must be fp32, fp16, bf16 or FP8");
  return CUDA_R_16BF;
}

Owned<cublasLtMatrixLayout_t> describe_matrix(const Library& lt, const mfuse_matrix_layout& matrix) {
  const auto column_major = [&](std::uint64_t rows, std::uint64_t columns, std::int64_t leading_dimension) {
    return make(lt.MatrixLayoutCreate, lt.MatrixLayoutDestroy, data_type(matrix.dtype), rows, columns,
                leading_dimension);
  };
  if (is_row_major(matrix)) return column_major(matrix.columns, matrix.rows, matrix.row_stride);
  require(matrix.row_stride == 1 && matrix.column_stride >= matrix.rows, "a matrix must be row-major or column-major");
  return column_major(matrix.rows, matrix.columns, matrix.column_stride);
}

void set_scales(const Library& lt, const Owned<cublasLtMatmulDesc_t>& operation, const float* a, const float* b) {
  set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, static_cast<const void*>(b));
  set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, static_cast<const void*>(a));
}

Owned<cublasLtMatmulDesc_t> describe_operation(const Library& lt, const mfuse_cublaslt_problem& problem) {
  auto operation = make(lt.MatmulDescCreate, lt.MatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto transpose = [](const mfuse_matrix_layout& matrix) -> std::int32_t {
    return is_row_major(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T;
  };
  set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA, transpose(problem.b));
  set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSB, transpose(problem.a));
  if (problem.has_bias != 0) {
    set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_BIAS});
  }
  if (is_fp8(problem.a)) {
    // The heuristic must see that there will be scales. It does not read them.
    alignas(MFUSE_CUBLASLT_ALIGNMENT) static constexpr float kPlaceholder = 1;
    set_scales(lt, operation, &kPlaceholder, &kPlaceholder);
    set(lt.MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
        static_cast<std::int8_t>(problem.fast_accumulation != 0));
  }
  return operation;
}

Owned<cublasLtMatmulPreference_t> describe_preference(const Library& lt, const mfuse_cublaslt_problem& problem) {
  auto preference = make(lt.MatmulPreferenceCreate, lt.MatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    set(lt.MatmulPreferenceSetAttribute, preference, attribute, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{MFUSE_CUBLASLT_WORKSPACE_BYTES});
  if (problem.out.dtype != MFUSE_FLOAT32) {  // split-K must not add its parts up in 16 bits
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, std::uint32_t{MFUSE_CUBLASLT_ALIGNMENT});
  }
  return preference;
}

// Into how many parts it splits K, and how it adds them up.
std::pair<std::int32_t, std::int32_t> order_of_sums(const Library& lt, const cublasLtMatmulAlgo_t& algorithm) {
  const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
    std::int32_t value = 0;
    std::size_t written = 0;
    call(lt.MatmulAlgoConfigGetAttribute, &algorithm, attribute, &value, sizeof(value), &written);
    return value;
  };
  return {get(CUBLASLT_ALGO_CONFIG_SPLITK_NUM), get(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME)};
}

}  // namespace

struct mfuse_cublaslt_plan {
 public:
  explicit mfuse_cublaslt_plan(const mfuse_cublaslt_problem& problem)
      : lt_(problem.library),
        a_(describe_matrix(lt_, problem.a)),
        b_(describe_matrix(lt_, problem.b)),
        out_(describe_matrix(lt_, problem.out)),
        operation_(describe_operation(lt_, problem)),
        preference_(describe_preference(lt_, problem)),
        handle_(lt_.handle(problem.device)),
        has_scales_(is_fp8(problem.a)) {
    std::vector<cublasLtMatmulHeuristicResult_t> suggested(problem.suggestions);
    int found = 0;
    call(lt_.MatmulAlgoGetHeuristic, handle_, operation_.get(), b_.get(), a_.get(), out_.get(), out_.get(),
         preference_.get(), static_cast<int>(suggested.size()), suggested.data(), &found);
    require(found > 0, "cuBLASLt has no algorithm for this GEMM");
    require(is_row_major(problem.out), "out must be row-major");
    algorithms_.push_back(suggested[0]);
    for (int index = 1; index < found; ++index) {
      const auto order = order_of_sums(lt_, suggested[index].algo);
      if (order == order_of_sums(lt_, suggested[0].algo)) algorithms_.push_back(suggested[index]);
    }
  }

  std::int64_t algorithm_count() const { return std::ssize(algorithms_); }

  const cublasLtMatmulHeuristicResult_t& algorithm(std::int64_t index) const {
    require(index >= 0 && index < algorithm_count(), "the plan has no such algorithm");
    return algorithms_[index];
  }

  void launch(const mfuse_cublaslt_gemm_args& args, cudaStream_t stream) const {
    const cublasLtMatmulHeuristicResult_t& chosen = algorithm(args.algorithm);
    std::unique_lock lock(operation_mutex_, std::defer_lock);
    if (args.bias != nullptr || has_scales_) lock.lock();
    if (has_scales_) {
      require(args.a_scale != nullptr && args.b_scale != nullptr, "an FP8 GEMM needs both scales");
      set_scales(lt_, operation_, args.a_scale, args.b_scale);
    }
    if (args.bias != nullptr) {
      set(lt_.MatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias);
    }
    const auto alpha = static_cast<float>(args.alpha);
    const float beta = args.accumulate != 0 ? 1 : 0;
    call(lt_.Matmul, handle_, operation_.get(), &alpha, args.b, b_.get(), args.a, a_.get(), &beta, args.out, out_.get(),
         args.out, out_.get(), &chosen.algo, args.workspace, chosen.workspaceSize, stream);
  }

 private:
  Library lt_;
  Owned<cublasLtMatrixLayout_t> a_, b_, out_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatmulPreference_t> preference_;
  cublasLtHandle_t handle_;
  bool has_scales_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;
  mutable std::mutex operation_mutex_;  // the addresses of the bias and the scales are part of `operation_`
};

mfuse_cublaslt_plan* mfuse_cublaslt_plan_create(const mfuse_cublaslt_problem* problem) {
  try {
    require(problem != nullptr && problem->library != nullptr, "problem and its library are required");
    require(problem->suggestions > 0, "suggestions must be positive");
    return std::make_unique<mfuse_cublaslt_plan>(*problem).release();
  } catch (...) {
    status_of_current_exception();
    return nullptr;
  }
}

void mfuse_cublaslt_plan_destroy(mfuse_cublaslt_plan* plan) { const std::unique_ptr<mfuse_cublaslt_plan> owned(plan); }

std::int64_t mfuse_cublaslt_algorithm_count(const mfuse_cublaslt_plan* plan) { return plan->algorithm_count(); }

std::int64_t mfuse_cublaslt_workspace_bytes(const mfuse_cublaslt_plan* plan, std::int64_t algorithm) {
  try {
    return static_cast<std::int64_t>(plan->algorithm(algorithm).workspaceSize);
  } catch (...) {
    status_of_current_exception();
    return -1;
  }
}

mfuse_status mfuse_cublaslt_gemm(const mfuse_cublaslt_gemm_args* args, void* stream) {
  return guarded(args, [&](const auto& checked) {
    require(checked.plan != nullptr, "plan is required");
    checked.plan->launch(checked, static_cast<cudaStream_t>(stream));
  });
}
