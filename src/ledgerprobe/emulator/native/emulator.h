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
};
// Logs the work, or adds it to the graph that the stream is capturing. Returns whether it ran now.
bool enqueue(CUstream stream, const Work& work);
void launch(CUstream stream, Kernel* kernel, dim3 grid = {}, dim3 block = {});

bool is_logging();
std::string log_line(const char* how, const Work& work);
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
