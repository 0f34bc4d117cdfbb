// Which devices there are, their attributes, and their contexts.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

constexpr int kReservedSharedBytes = 1024;
thread_local int current = 0;
bool has_context[kMostDevices];

// Engines narrow this for the workers that they start.
int visible_devices() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return profile().count;
  return *list && *list != '-' ? std::min<int>(1 + std::count(list, list + strlen(list), ','), profile().count) : 0;
}

// As NVML numbers it.
int physical_index(int device) {
  const char* entry = getenv("CUDA_VISIBLE_DEVICES");
  if (!entry) return device;
  for (; device > 0 && strchr(entry, ','); device--) entry = strchr(entry, ',') + 1;
  return atoi(entry);
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&has_context[device]); }

}  // namespace

const Profile& profile() {
  static const Profile parsed = [] {
    Profile p{};
    if (const char* text = getenv("LEDGERPROBE_EMULATED_DEVICE"))
      sscanf(text, "%d %d.%d %d %d %d %d %d %d %d %95[^\n]", &p.count, &p.major, &p.minor, &p.multiprocessors,
             &p.memory_mib, &p.l2_mib, &p.shared_kib, &p.threads_per_sm, &p.blocks_per_sm, &p.nvlink, p.name);
    return p;
  }();
  return parsed;
}

int current_device() { return current; }

// The runtime numbers its attributes as the driver does. A feature that is not listed is absent.
int attribute(int which) {
  const Profile& p = profile();
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return p.major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return p.minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return p.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return p.threads_per_sm;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return p.blocks_per_sm;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return p.l2_mib << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return p.shared_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (p.shared_kib << 10) - kReservedSharedBytes;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return kReservedSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: return p.major >= 9;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return p.major >= 9 && p.nvlink;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 0xffff;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 64 << 10;
    // Nothing here takes time, so these are only plausible. Callers divide by them.
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 4096;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: return 0;
  }
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetDeviceCount(int* count) { return (*count = visible_devices()) ? cudaSuccess : cudaErrorNoDevice; }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) { return answer(can, device != peer); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return ok; }
cudaError_t cudaDeviceSetLimit(cudaLimit, size_t) { return ok; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return cudaErrorInvalidDevice;
  has_context[current = device] = true;
  return ok;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", physical_index(device) + 1);
  return ok;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, profile().name);
  p.pciBusID = p.uuid.bytes[15] = physical_index(device) + 1;
  p.totalGlobalMem = profile().memory_bytes();
  p.major = attribute(cudaDevAttrComputeCapabilityMajor);
  p.minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p.totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  p.regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  p.clusterLaunch = attribute(cudaDevAttrClusterLaunch);
  p.unifiedAddressing = p.canMapHostMemory = p.cooperativeLaunch = p.concurrentKernels = p.hostRegisterSupported = 1;
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return ok;
}

CUresult cuInit(unsigned) { return visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
CUresult cuDeviceGetCount(int* count) { return answer(count, visible_devices()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return answer(value, attribute(which)); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return answer(bytes, profile().memory_bytes()); }

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  snprintf(name, length, "%s", profile().name);
  return ok;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  has_context[device] = true;
  return answer(context, context_of(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  answer(flags, 0);
  return answer(active, has_context[device] || used_bytes(device));
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) current = reinterpret_cast<bool*>(context) - has_context;
  return ok;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return ok; }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, context_of(current)); }
CUresult cuCtxPushCurrent(CUcontext context) { return cuCtxSetCurrent(context); }
CUresult cuCtxPopCurrent(CUcontext* context) { return cuCtxGetCurrent(context); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 1 << 30); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return ok; }
