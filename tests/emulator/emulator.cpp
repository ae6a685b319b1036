// Runs a grid on the CPU: blocks one after another, and the threads of a block as coroutines that hand over at
// barriers.
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <array>
#include <boost/context/fiber.hpp>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl37-c,cert-dcl51-cpp): CUDA's names.
// NOLINTBEGIN(bugprone-throwing-static-initialization): a failure to allocate should end the test run.
thread_local uint3 threadIdx;
thread_local uint3 blockIdx;
thread_local dim3 blockDim;
thread_local dim3 gridDim;

namespace {

constexpr int kSms = 3;  // few, so that small tests already make blocks loop
constexpr int kSharedBytes = 227 * 1024;
constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{128} * 1024;

}  // namespace

namespace mfuse::kernels {
thread_local uint4 row_stages[kSharedBytes / sizeof(uint4)];
}

namespace {

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
};

using Fiber = boost::context::fiber;

// Lends a fiber its thread's stack, which outlives it.
struct LentStack {
  [[nodiscard]] boost::context::stack_context allocate() const {
    boost::context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = memory + kStackBytes;
    return stack;
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}

  char* memory;
};

struct Thread {
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  Fiber fiber;  // empty once it has finished
  unsigned barriers = 0;
  unsigned shuffles = 0;
  std::array<int, 2> offered{};
  std::deque<std::vector<Copy>> copy_groups;
};

struct Block {
  std::deque<Thread> threads;
  unsigned size = 0;
  unsigned current = 0;
  bool progressed = false;
  bool faulted = false;
  Fiber scheduler;
  const std::function<void()>* body = nullptr;

  Thread& self() { return threads[current]; }

  template <class Ready>
  void wait_until(Ready ready) {
    progressed = true;
    while (!ready()) scheduler = std::move(scheduler).resume();
  }

  cudaError_t run();
};

thread_local Block block;
// NOLINTEND(bugprone-throwing-static-initialization)

Fiber thread_main(Fiber&& scheduler) {
  block.scheduler = std::move(scheduler);
  (*block.body)();
  block.progressed = true;
  return std::move(block.scheduler);
}

void restart(Thread& thread) {
  thread.fiber = {};  // which unwinds one that a failed launch has left on this stack
  thread.barriers = thread.shuffles = 0;
  thread.copy_groups.assign(1, {});
  thread.fiber = Fiber(std::allocator_arg, LentStack{thread.stack.get()}, thread_main);
}

cudaError_t Block::run() {
  for (unsigned index = 0; index < size; ++index) restart(threads[index]);
  for (unsigned running = size; running > 0;) {
    progressed = false;
    for (current = 0; current < size; ++current) {
      if (!self().fiber) continue;
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      self().fiber = std::move(self().fiber).resume();
      running -= self().fiber ? 0 : 1;
    }
    if (!progressed) return cudaErrorLaunchTimeout;  // some thread skipped a barrier
  }
  return faulted ? cudaErrorMisalignedAddress : cudaSuccess;
}

// Waits until the whole warp has offered a value, and gives a function from a lane to its value.
auto exchange(int value) {
  const unsigned turn = ++block.self().shuffles;
  block.self().offered[turn % 2] = value;
  const unsigned first = block.current / kWarp * kWarp;
  unsigned arrived = 0;
  block.wait_until([&] {
    while (arrived < kWarp && block.threads[first + arrived].shuffles >= turn) ++arrived;
    return arrived == kWarp;
  });
  return [first, turn](unsigned lane) { return block.threads[first + lane].offered[turn % 2]; };
}

}  // namespace

void __syncthreads() {
  const unsigned turn = ++block.self().barriers;
  unsigned arrived = 0;
  block.wait_until([&] {
    while (arrived < block.size && block.threads[arrived].barriers >= turn) ++arrived;
    return arrived == block.size;
  });
}

float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  return std::bit_cast<float>(exchange(std::bit_cast<int>(value))(block.current % kWarp ^ distance));
}

int __shfl_sync(unsigned /*mask*/, int value, int lane) { return exchange(value)(lane); }

int __shfl_up_sync(unsigned /*mask*/, int value, int distance) {
  const auto lane = static_cast<int>(block.current % kWarp);
  return exchange(value)(lane >= distance ? lane - distance : lane);
}

unsigned __match_any_sync(unsigned /*mask*/, int value) {
  const auto value_of = exchange(value);
  unsigned alike = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) alike |= value_of(lane) == value ? 1U << lane : 0;
  return alike;
}

void __pipeline_memcpy_async(void* to, const void* from, std::size_t bytes) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % bytes != 0)
    block.faulted = true;
  block.self().copy_groups.back().push_back({to, from, bytes});
}

void __pipeline_commit() { block.self().copy_groups.emplace_back(); }

void __pipeline_wait_prior(std::size_t newest_to_leave) {
  auto& groups = block.self().copy_groups;
  for (; groups.size() > newest_to_leave + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

cudaError_t emulator::run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  block.size = blockDim.x * blockDim.y;
  if (gridDim.x == 0 || gridDim.y == 0 || gridDim.y > 65535 || block.size == 0 || block.size > kMaxThreads ||
      config.dynamicSmemBytes > kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  block.threads.resize(std::max<std::size_t>(block.threads.size(), block.size));
  block.body = &thread_body;
  block.faulted = false;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      std::memset(mfuse::kernels::row_stages, 0xff, config.dynamicSmemBytes);  // NaN in every floating type
      if (const cudaError_t error = block.run(); error != cudaSuccess) return error;
    }
  }
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  switch (attr) {
    case cudaDevAttrMultiProcessorCount:
      *value = kSms;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = kSharedBytes;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      return cudaSuccess;
    default:
      return cudaErrorInvalidValue;
  }
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchTimeout) return "emulator: threads wait at a barrier that others never reach";
  return error == cudaErrorMisalignedAddress ? "emulator: misaligned copy" : "emulator: invalid launch";
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl37-c,cert-dcl51-cpp)
