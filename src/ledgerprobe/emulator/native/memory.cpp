// Device memory is address space that is reserved and hardly ever touched, so weights and caches take none of the host's.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <numeric>

#include "emulator.h"

using namespace emulator;

namespace {

// Engines read back some of what they upload, such as scales and lengths. Anything larger is dropped.
constexpr size_t kLargestWriteKept = 256 << 10;
constexpr size_t kGranularity = 2 << 20;

struct Range {
  size_t bytes;
  cudaMemoryType type;
  int device;
  size_t charged_bytes;  // none for pinned memory, a reservation or another rank's memory
};
using Ranges = std::map<char*, Range>;

// Of the virtual-memory calls. It lasts until it is both released and unmapped.
struct Allocation {
  size_t charged_bytes;
  int device;
  int references = 1;
};
using Mappings = std::map<CUdeviceptr, Allocation*>;

size_t used[kMostDevices];

bool charge(int device, size_t bytes) {
  if (used[device] + bytes > profile().memory_bytes()) return false;
  used[device] += bytes;
  return true;
}

cudaError_t reserve(void** address, Range range) {
  Lock lock;
  if (!range.bytes) return answer(address, nullptr);
  size_t padded = range.bytes + kGranularity;
  void* mapped = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
  if (!charge(range.device, range.charged_bytes)) return munmap(mapped, padded), cudaErrorMemoryAllocation;
  size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kGranularity;
  char* start = static_cast<char*>(mapped) + skipped;
  munmap(mapped, skipped);
  munmap(start + (range.bytes + 4095) / 4096 * 4096, kGranularity - skipped);
  madvise(start, range.bytes, MADV_NOHUGEPAGE);  // or else a small write would take 2 MB
  lasting<Ranges>()[start] = range;
  return answer(address, start);
}

Success release(void* address) {
  Lock lock;
  if (auto entry = lasting<Ranges>().extract(static_cast<char*>(address))) {
    used[entry.mapped().device] -= entry.mapped().charged_bytes;
    munmap(address, entry.mapped().bytes);
  }
  return ok;
}

// Plain host memory is in no range.
std::pair<char*, Range> range_at(const void* address) {
  Lock lock;
  char* at = static_cast<char*>(const_cast<void*>(address));
  auto after = lasting<Ranges>().upper_bound(at);
  if (after != lasting<Ranges>().begin() && at < std::prev(after)->first + std::prev(after)->second.bytes)
    return *std::prev(after);
  return {nullptr, {0, cudaMemoryTypeUnregistered, 0, 0}};
}

bool keeps_write(void* to, size_t bytes) {
  return bytes <= kLargestWriteKept || range_at(to).second.type != cudaMemoryTypeDevice;
}

bool enqueue_copy(CUstream stream, size_t bytes, const void* from, const void* to) {
  cudaMemoryType source = range_at(from).second.type, target = to ? range_at(to).second.type : cudaMemoryTypeDevice;
  return enqueue(stream, {CU_GRAPH_NODE_TYPE_MEMCPY, kernel_named("memcpy"), {}, {}, false, bytes, source, target});
}

void drop(Allocation* allocation) {
  if (--allocation->references) return;
  used[allocation->device] -= allocation->charged_bytes;
  delete allocation;
}

Allocation* allocation_of(CUmemGenericAllocationHandle handle) { return reinterpret_cast<Allocation*>(handle); }
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

size_t emulator::used_bytes(int device) { return used[device]; }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return reserve(address, {bytes, cudaMemoryTypeDevice, current_device(), bytes});
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return reserve(address, {bytes, cudaMemoryTypeHost, current_device(), 0});
}

cudaError_t cudaMallocHost(void** address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) { return answer(on_device, on_host); }

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  Lock lock;
  lasting<Ranges>()[static_cast<char*>(address)] = {bytes, cudaMemoryTypeHost, current_device(), 0};
  return ok;
}

cudaError_t cudaHostUnregister(void* address) {
  Lock lock;
  lasting<Ranges>().erase(static_cast<char*>(address));
  return ok;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  answer(free, profile().memory_bytes() - used[current_device()]);
  return answer(total, profile().memory_bytes());
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Range range = range_at(address).second;
  attributes->type = range.type;
  attributes->device = range.device;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  return ok;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, CUstream stream) {
  if (bytes && enqueue_copy(stream, bytes, from, to) && keeps_write(to, bytes)) memmove(to, from, bytes);
  return ok;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind, CUstream stream) {
  if (enqueue_copy(stream, width * rows, from, to) && keeps_write(to, to_pitch * rows))
    for (size_t row = 0; row < rows; row++)
      memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
  return ok;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, CUstream stream) {
  Work work = {CU_GRAPH_NODE_TYPE_MEMSET, kernel_named("memset"), {}, {}, false, bytes};
  if (bytes && enqueue(stream, work) && keeps_write(to, bytes)) memset(to, value, bytes);
  return ok;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, CUstream stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

// The log has a batch as one copy, of all its bytes.
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count, CUmemcpyAttributes*, size_t*,
                            size_t, CUstream stream) {
  size_t bytes = std::accumulate(sizes, sizes + count, size_t{0});
  if (bytes && enqueue_copy(stream, bytes, pointer(from[0]), pointer(to[0])))
    for (size_t at = 0; at < count; at++)
      if (keeps_write(pointer(to[at]), bytes)) memmove(pointer(to[at]), pointer(from[at]), sizes[at]);
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyToSymbol(const void*, const void* from, size_t bytes, size_t, cudaMemcpyKind) {
  enqueue_copy(nullptr, bytes, from, nullptr);
  return ok;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// No kernel reads another rank's memory, so a fresh range of the same size stands for it.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  size_t size_and_start[] = {range_at(address).second.bytes, reinterpret_cast<uintptr_t>(address)};
  *handle = {};
  memcpy(handle->reserved, size_and_start, sizeof size_and_start);
  return ok;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  size_t bytes;
  memcpy(&bytes, handle.reserved, sizeof bytes);
  return reserve(address, {bytes, cudaMemoryTypeDevice, current_device(), 0});
}

cudaError_t cudaIpcCloseMemHandle(void* address) { return release(address); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return CUresult(cudaMalloc(reinterpret_cast<void**>(address), bytes));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return CUresult(cudaMemcpy(pointer(to), from, bytes, cudaMemcpyDefault));
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return CUresult(cudaMemcpy(to, pointer(from), bytes, cudaMemcpyDefault));
}

// Only kernels read what these two would write.
CUresult cuMemsetD16(CUdeviceptr to, unsigned short, size_t count) { return cuMemsetD8(to, 0, 2 * count); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned, size_t count) { return cuMemsetD8(to, 0, 4 * count); }

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) {
  return CUresult(cudaMemset(pointer(to), value, bytes));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return CUresult(cudaMemsetAsync(pointer(to), value, bytes, stream));
}

CUresult cuMemFree(CUdeviceptr address) { return release(pointer(address)); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  auto [start, range] = range_at(pointer(address));
  if (!start) return CUDA_ERROR_NOT_FOUND;
  answer(base, reinterpret_cast<CUdeviceptr>(start));
  return answer(bytes, range.bytes);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  auto [start, range] = range_at(pointer(address));
  if (!start) return CUDA_ERROR_INVALID_VALUE;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return answer(static_cast<CUdeviceptr*>(value), address);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer(static_cast<void**>(value), start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer(static_cast<size_t*>(value), range.bytes);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return answer(static_cast<int*>(value), range.type);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer(static_cast<int*>(value), range.device);
    case CU_POINTER_ATTRIBUTE_CONTEXT: return cuDevicePrimaryCtxRetain(static_cast<CUcontext*>(value), range.device);
    default: return refuse("an attribute of cuPointerGetAttribute"), CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr address) {
  for (unsigned index = 0; index < count; index++) cuPointerGetAttribute(values[index], which[index], address);
  return ok;
}

// Virtual memory. A reservation can be used at once, so mapping only keeps the accounts.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return CUresult(reserve(reinterpret_cast<void**>(address), {bytes, cudaMemoryTypeDevice, current_device(), 0}));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long) {
  Lock lock;
  if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return answer(handle, new Allocation{});
  if (!charge(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return answer(handle, new Allocation{bytes, properties->location.id});
}

CUresult cuMemMap(CUdeviceptr address, size_t, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  Lock lock;
  (lasting<Mappings>()[address] = allocation_of(handle))->references++;
  return ok;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  Lock lock;
  Mappings& mappings = lasting<Mappings>();
  for (auto each = mappings.lower_bound(address); each != mappings.end() && each->first < address + bytes;)
    drop(each->second), each = mappings.erase(each);
  return ok;
}

// Engines call it to learn whether memory came from these calls or from cudaMalloc.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  Lock lock;
  Mappings& mappings = lasting<Mappings>();
  auto after = mappings.upper_bound(reinterpret_cast<CUdeviceptr>(address));
  char* reserved = range_at(address).first;
  if (!reserved || after == mappings.begin() || pointer(std::prev(after)->first) < reserved)
    return CUDA_ERROR_INVALID_VALUE;
  std::prev(after)->second->references++;
  return answer(handle, std::prev(after)->second);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock;
  drop(allocation_of(handle));
  return ok;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return answer(bytes, kGranularity);
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle, CUmemAllocationHandleType type,
                                      unsigned long long) {
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(static_cast<int*>(shared), open("/dev/null", O_RDONLY | O_CLOEXEC));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void*, CUmemAllocationHandleType) {
  return answer(handle, new Allocation{});
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp*) {
  return answer(handle, new Allocation{});
}

CUresult cuMulticastGetGranularity(size_t* bytes, const CUmulticastObjectProp*, CUmulticastGranularity_flags) {
  return answer(bytes, kGranularity);
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle, size_t, CUmemGenericAllocationHandle, size_t, size_t,
                            unsigned long long) {
  return ok;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle, CUdevice) { return ok; }
CUresult cuMulticastUnbind(CUmemGenericAllocationHandle, CUdevice, size_t, size_t) { return ok; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return ok; }
CUresult cuMemAddressFree(CUdeviceptr address, size_t) { return release(pointer(address)); }
