// An emulated GPU: one preloaded library that answers CUDA's calls, runs no kernel, and logs every launch.
// Calls are defined against NVIDIA's own headers, so the compiler checks their signatures.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>
#include <string>

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr int kCudaVersion = CUDA_VERSION;
constexpr int kMostDevices = 64;

// From the variable that profiles.py writes.
struct Profile {
  int count, major, minor, multiprocessors, memory_mib, l2_mib, shared_kib, threads_per_sm, blocks_per_sm, nvlink;
  char name[96];

  size_t memory_bytes() const { return size_t(memory_mib) << 20; }
};
const Profile& profile();
int attribute(int which);
int current_device();
size_t used_bytes(int device);

struct Kernel {
  std::string name;
};
Kernel* kernel_named(const std::string& name);
Kernel* kernel_at(const void* handle);

struct Work {
  CUgraphNodeType type;
  Kernel* kernel;  // a copy has one too, for its name in the log
  dim3 grid, block;
  bool by_driver = false;  // launched through the driver's API and not the runtime's
  size_t bytes = 0;
  cudaMemoryType from = cudaMemoryTypeDevice, to = cudaMemoryTypeDevice;
};
// Logs the work, or adds it to the graph that the stream is capturing. Returns whether it ran now.
bool enqueue(CUstream stream, const Work& work);
void launch(CUstream stream, Kernel* kernel, dim3 grid = {}, dim3 block = {});

// What tests ask for in $LEDGERPROBE_DEVICE_TIMES, which clock.cpp describes.
struct Script {
  uint64_t unit_ns = 0, drop_every = 0;
  bool launches_early = false, copies_as_kernels = false, splits_products = false;
};
const Script& script();

// One piece of work on the made-up clock. What is launched early starts before its own time does.
struct Span {
  uint64_t start_ns = 0, end_ns = 0, own_ns = 0;
};
uint64_t now_ns();
bool keeps_time();
Span span_after(const Span& before, uint64_t ready_ns, const Work& work);
Span& latest_on(CUstream stream);
uint64_t device_free_ns();
void wait_until(uint64_t ns);

// What CUPTI tells its subscriber: a call on the host, and then each piece of work that the call gave the device.
bool is_tracing();
void trace_call(const Work& work);
void trace_work(const Work& work, const Span& span, CUstream stream, uint64_t graph_node = 0);

bool is_logging();
std::string log_line(const char* how, const Work& work, const Span& span = {});
void write_log(const std::string& lines);

// Says once which call is missing, and keeps its name for the error strings.
void refuse(const char* call);
const char* error_text(int code);

// Engines free memory in their own exit handlers, so our tables are never destroyed.
template <class Table>
Table& lasting() {
  static auto* table = new Table;
  return *table;
}

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(lasting<std::recursive_mutex>()) {}
};

// A handle that only has to be unlike every other.
template <class Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(new char);
}

// Success is 0 in the runtime, the driver, cuBLAS, NCCL and NVML alike.
struct Success {
  template <class Status>
  operator Status() const { return Status(0); }
};
constexpr Success ok;

template <class Result, class Value>
Success answer(Result* result, Value value) {
  if (result) *result = Result(value);
  return ok;
}

}  // namespace emulator
#pragma GCC visibility pop
