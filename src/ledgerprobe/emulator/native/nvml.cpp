// NVML, by which engines find GPUs without starting CUDA. Its callers look each call up, and name any that is missing.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

using Handle = uintptr_t;  // the device's index plus 1

constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kCapabilityNvLink = 2;
constexpr int kP2pNotSupported = 5;

template <class... Values>
int print(char* text, unsigned length, const char* format, Values... values) {
  snprintf(text, length, format, values...);
  return ok;
}

}  // namespace

extern "C" {

int nvmlInit() { return ok; }
int nvmlInit_v2() { return ok; }
int nvmlInitWithFlags() { return ok; }
int nvmlShutdown() { return ok; }
int nvmlSystemGetCudaDriverVersion(int* version) { return answer(version, kCudaVersion); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, kCudaVersion); }
int nvmlSystemGetDriverVersion(char* text, unsigned length) { return print(text, length, "%s", "580.00"); }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, profile().count); }
int nvmlDeviceGetIndex(Handle device, unsigned* index) { return answer(index, device - 1); }
int nvmlDeviceGetName(Handle, char* text, unsigned length) { return print(text, length, "%s", profile().name); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* device) {
  return index < unsigned(profile().count) ? answer(device, index + 1) : kInvalidArgument;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* device) {
  const char* bus = strchr(id, ':');
  return bus ? answer(device, strtoul(bus + 1, nullptr, 16)) : kInvalidArgument;
}

int nvmlDeviceGetUUID(Handle device, char* text, unsigned length) {
  return print(text, length, "GPU-00000000-0000-0000-0000-%012lx", device);
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* device) {
  const char* last = strrchr(uuid, '-');
  return last ? answer(device, strtoul(last + 1, nullptr, 16)) : kInvalidArgument;
}

int nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  answer(major, profile().major);
  return answer(minor, profile().minor);
}

int nvmlDeviceGetMemoryInfo(Handle device, unsigned long long total_free_used[3]) {
  total_free_used[0] = profile().memory_bytes();
  total_free_used[2] = used_bytes(device - 1);
  return answer(&total_free_used[1], total_free_used[0] - total_free_used[2]);
}

int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count) { return answer(count, 0); }
int nvmlDeviceGetMemoryBusWidth(Handle, unsigned* bits) { return answer(bits, attribute(cudaDevAttrGlobalMemoryBusWidth)); }
int nvmlDeviceGetClockInfo(Handle, int, unsigned* mhz) { return answer(mhz, attribute(cudaDevAttrClockRate) / 1000); }
int nvmlDeviceGetMaxClockInfo(Handle device, int clock, unsigned* mhz) { return nvmlDeviceGetClockInfo(device, clock, mhz); }

// Confidential computing is off, which is what a zeroed answer says, and callers pass it zeroed.
int nvmlSystemGetConfComputeSettings() { return ok; }
int nvmlSystemGetConfComputeState() { return ok; }

// One machine, with no fabric between machines. PyTorch will not use the driver at all unless these exist.
int nvmlDeviceGetGpuFabricInfoV() { return ok; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

int nvmlDeviceGetP2PStatus(Handle, Handle, int capability, int* status) {
  return answer(status, capability == kCapabilityNvLink && !profile().nvlink ? kP2pNotSupported : 0);
}
}
