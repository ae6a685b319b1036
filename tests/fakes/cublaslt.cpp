// A cuBLASLt that logs each call, and multiplies host memory in plain loops.
//
// It suggests up to five algorithms, for leading dimensions that are multiples of 8. Their traits are in kAlgorithms.
#include <cublasLt.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <utility>

namespace {

struct Traits {
  std::int32_t split_count;
  std::size_t workspace_bytes;
  int duration;
  float error;  // added to each result
};
constexpr std::array<Traits, 5> kAlgorithms{{
    {.split_count = 1, .workspace_bytes = 1024, .duration = 10, .error = 0},
    {.split_count = 2, .workspace_bytes = 0, .duration = 1, .error = 0},
    {.split_count = 1, .workspace_bytes = 0, .duration = 2, .error = 1},
    {.split_count = 1, .workspace_bytes = 4096, .duration = 5, .error = 0},
    {.split_count = 1, .workspace_bytes = 0, .duration = 7, .error = 0},
}};

// A handle or a descriptor. The log knows it by the count of those made before it.
struct Object {
  int id;
  std::map<int, std::uint64_t> attributes;
  cudaDataType type = CUDA_R_32F;
  std::uint64_t rows = 0, columns = 0;
  std::int64_t leading_dimension = 0;
};

std::string calls;
int made = 0;
int clock_now = 0;

template <class... Values>
cublasStatus_t note(const char* name, const Values&... values) {
  std::ostringstream line;
  line << name;
  ((line << ' ' << values), ...);
  calls += line.str() + '\n';
  return CUBLAS_STATUS_SUCCESS;
}

Object& object(void* handle) { return *static_cast<Object*>(handle); }
std::string id(void* handle) { return '#' + std::to_string(object(handle).id); }
std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

template <class Handle>
Object& create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new Object{.id = made++});
  return object(*handle);
}

cublasStatus_t destroy(const char* name, void* handle) {
  note(name, id(handle));
  delete &object(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(const char* name, void* handle, int attribute, const void* value, std::size_t bytes) {
  std::uint64_t& kept = object(handle).attributes[attribute] = 0;
  std::memcpy(&kept, value, std::min(bytes, sizeof(kept)));
  return note(name, id(handle), attribute, kept, bytes);
}

float load(const void* data, cudaDataType type, std::uint64_t index) {
  if (type == CUDA_R_8F_E4M3) return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[index]);
  if (type == CUDA_R_8F_E5M2) return static_cast<float>(static_cast<const __nv_fp8_e5m2*>(data)[index]);
  if (type == CUDA_R_16BF) return static_cast<const __nv_bfloat16*>(data)[index];
  if (type == CUDA_R_16F) return static_cast<const __half*>(data)[index];
  return static_cast<const float*>(data)[index];
}

float element(const void* data, const Object& layout, bool transposed, std::uint64_t row, std::uint64_t column) {
  if (transposed) std::swap(row, column);
  return load(data, layout.type, row + column * layout.leading_dimension);
}

void store(void* data, cudaDataType type, std::uint64_t index, float value) {
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[index] = value;
  if (type == CUDA_R_16F) static_cast<__half*>(data)[index] = value;
  if (type == CUDA_R_32F) static_cast<float*>(data)[index] = value;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)
extern "C" {

// The calls since the last time, one to a line.
const char* fake_cublaslt_take_log() {
  static std::string taken;
  taken = std::exchange(calls, {});
  return taken.c_str();
}

// The sum of the durations of all GEMMs so far.
int fake_cublaslt_clock() { return clock_now; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  create(handle);
  return note("Create", id(*handle));
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, std::uint64_t rows,
                                          std::uint64_t columns, std::int64_t leading_dimension) {
  Object& created = create(layout);
  created = {created.id, {}, type, rows, columns, leading_dimension};
  return note("MatrixLayoutCreate", id(*layout), type, rows, columns, leading_dimension);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  create(operation);
  return note("MatmulDescCreate", id(*operation), compute, scale);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  create(preference);
  return note("MatmulPreferenceCreate", id(*preference));
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy("MatrixLayoutDestroy", layout);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy("MatmulDescDestroy", operation);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy("MatmulPreferenceDestroy", preference);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t bytes) {
  return set("MatmulDescSetAttribute", operation, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    std::size_t bytes) {
  return set("MatmulPreferenceSetAttribute", preference, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  note("MatmulAlgoGetHeuristic", id(handle), id(operation), id(a), id(b), id(c), id(d), id(preference), wanted);
  if ((object(a).leading_dimension | object(b).leading_dimension) % 8 != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  *found = std::min<int>(wanted, kAlgorithms.size());
  for (int index = 0; index < *found; ++index) {
    results[index] = {.workspaceSize = kAlgorithms.at(index).workspace_bytes};
    std::ranges::fill(results[index].algo.data, index);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    std::size_t bytes, std::size_t* written) {
  const std::int32_t split_count = kAlgorithms.at(algorithm->data[7]).split_count;
  *static_cast<std::int32_t*>(value) = attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? split_count : 0;
  *written = sizeof(std::int32_t);
  return note("MatmulAlgoConfigGetAttribute", algorithm->data[7], attribute, bytes);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  const float scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  note("Matmul", id(handle), id(operation), scale, address(a), id(a_layout), address(b), id(b_layout), kept, address(c),
       id(c_layout), address(d), id(d_layout), algorithm->data[7], address(workspace), workspace_bytes,
       address(stream));
  const Traits& traits = kAlgorithms.at(algorithm->data[7]);
  const bool is_aligned = (address(a) | address(b) | address(d) | address(workspace)) % 16 == 0;
  if (!is_aligned || workspace_bytes < traits.workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;
  std::fill_n(static_cast<char*>(workspace), workspace_bytes, '?');
  clock_now += traits.duration;

  auto& attributes = object(operation).attributes;
  const bool a_transposed = attributes[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T;
  const bool b_transposed = attributes[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T;
  const bool has_bias = attributes[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS;
  const auto* bias = std::bit_cast<const void*>(attributes[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
  const Object &left = object(a_layout), &right = object(b_layout), &out = object(d_layout);
  float operand_scales = 1;
  if (left.type == CUDA_R_8F_E4M3 || left.type == CUDA_R_8F_E5M2) {
    if (!a_transposed || b_transposed) return CUBLAS_STATUS_NOT_SUPPORTED;
    for (const int pointer : {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER}) {
      operand_scales *= *std::bit_cast<const float*>(attributes[pointer]);
    }
  }
  for (std::uint64_t column = 0; column < out.columns; ++column) {
    for (std::uint64_t row = 0; row < out.rows; ++row) {
      float sum = 0;
      for (std::uint64_t k = 0; k < (a_transposed ? left.rows : left.columns); ++k) {
        sum += element(a, left, a_transposed, row, k) * element(b, right, b_transposed, k, column);
      }
      sum = scale * operand_scales * sum + (has_bias ? load(bias, out.type, row) : 0) + traits.error;
      if (kept != 0) sum += kept * element(c, object(c_layout), false, row, column);
      store(d, out.type, row + column * out.leading_dimension, sum);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)
