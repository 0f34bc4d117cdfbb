// Kernels: their names, as programs register or load them, and their launches.
#include <elf.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <unordered_map>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

using KernelsByHandle = std::unordered_map<const void*, Kernel*>;
using KernelsByName = std::unordered_map<std::string, Kernel>;

// What a kernel would need is not read from its binary, so every kernel seems a modest one.
constexpr int kRegisters = 32;
constexpr int kBlocksPerMultiprocessor = 2;

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  CUstream stream;
};
thread_local std::vector<Configuration> configurations;

int function_attribute(int which) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return attribute(cudaDevAttrMaxThreadsPerBlock);
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return kRegisters;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: {
      // CUB checks this against what was compiled in, and PyTorch runs its sm_86 code on sm_89.
      int version = 10 * profile().major + profile().minor;
      return version == 89 ? 86 : version;
    }
    default: return 0;
  }
}

// A cubin is an ELF file, in which kernels have this mark.
constexpr unsigned char kEntryPoint = 0x10;

std::vector<Kernel*> kernels_in(const char* image) {
  std::vector<Kernel*> kernels;
  if (strncmp(image, ELFMAG, SELFMAG)) return kernels;
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(&image[header->e_shoff]);
  for (auto* table = sections; table < sections + header->e_shnum; table++) {
    if (table->sh_type != SHT_SYMTAB) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(&image[table->sh_offset]);
    for (auto* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; symbol++)
      if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_other & kEntryPoint)
        kernels.push_back(kernel_named(&image[sections[table->sh_link].sh_offset + symbol->st_name]));
  }
  return kernels;
}

}  // namespace
}  // namespace emulator

struct CUlib_st {
  std::vector<emulator::Kernel*> kernels;  // known only of a cubin
};

namespace emulator {

Kernel* kernel_named(const std::string& name) {
  Lock lock;
  Kernel* kernel = &lasting<KernelsByName>().try_emplace(name, Kernel{name}).first->second;
  return lasting<KernelsByHandle>()[kernel] = kernel;
}

Kernel* kernel_at(const void* handle) {
  Lock lock;
  auto found = lasting<KernelsByHandle>().find(handle);
  return found == lasting<KernelsByHandle>().end() ? kernel_named("unnamed kernel") : found->second;
}

void launch(CUstream stream, Kernel* kernel, dim3 grid, dim3 block) {
  enqueue(stream, {CU_GRAPH_NODE_TYPE_KERNEL, kernel, grid, block});
}

}  // namespace emulator

using namespace emulator;

// What nvcc's host code calls, as crt/host_runtime.h and crt/device_functions.h declare it.
extern "C" {
void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**) {}
void __cudaRegisterManagedVar(void**) {}
char __cudaInitModule(void**) { return 0; }
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* host) { return answer(kernel, kernel_at(host)); }

void __cudaRegisterFunction(void**, const char* host, char*, const char* name) {
  Lock lock;
  lasting<KernelsByHandle>()[host] = kernel_named(name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return ok;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, CUstream* stream) {
  const Configuration& last = configurations.back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  configurations.pop_back();
  return ok;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void**, size_t, CUstream stream) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, 0, stream);
}
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t, CUstream stream) {
  launch(stream, kernel_at(function), grid, block);
  return ok;
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void**, size_t, CUstream stream) {
  return cudaLaunchKernel(function, grid, block, nullptr, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, nullptr, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // Not cleared as a whole, since the caller's headers may make it shorter than ours do.
  attributes->sharedSizeBytes = attributes->constSizeBytes = attributes->localSizeBytes = 0;
  attributes->maxThreadsPerBlock = function_attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  attributes->maxDynamicSharedSizeBytes = function_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  attributes->numRegs = function_attribute(CU_FUNC_ATTRIBUTE_NUM_REGS);
  attributes->ptxVersion = attributes->binaryVersion = function_attribute(CU_FUNC_ATTRIBUTE_BINARY_VERSION);
  return ok;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return ok; }
cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return ok; }
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t, cudaFuncAttribute, int, int) { return ok; }
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* host) { return answer(function, kernel_at(host)); }
cudaError_t cudaLibraryUnload(cudaLibrary_t) { return ok; }

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void*, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
  return answer(library, new CUlib_st);
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t, const char* name) {
  return answer(kernel, kernel_named(name));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer(blocks, kBlocksPerMultiprocessor);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, kBlocksPerMultiprocessor);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*, const cudaLaunchConfig_t*) {
  return answer(clusters, profile().multiprocessors / 2);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**, void**) {
  dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  enqueue(stream, {CU_GRAPH_NODE_TYPE_KERNEL, kernel_at(function), grid, block, true});
  return ok;
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned, CUstream stream,
                                   void**) {
  return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, 0, stream, nullptr, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, 0,
                        c->hStream, nullptr, nullptr);
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleUnload(CUmodule) { return ok; }
CUresult cuModuleGetFunction(CUfunction* found, CUmodule, const char* name) { return answer(found, kernel_named(name)); }
CUresult cuLibraryGetKernel(CUkernel* found, CUlibrary, const char* name) { return answer(found, kernel_named(name)); }
CUresult cuLibraryUnload(CUlibrary) { return ok; }
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) { return answer(function, kernel); }
CUresult cuFuncGetName(const char** name, CUfunction function) { return answer(name, kernel_at(function)->name.c_str()); }
CUresult cuKernelGetName(const char** name, CUkernel kernel) { return answer(name, kernel_at(kernel)->name.c_str()); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return ok; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return ok; }
CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel, CUdevice) { return ok; }

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  return answer(library, new CUlib_st{kernels_in(static_cast<const char*>(image))});
}

CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**, unsigned, CUlibraryOption*,
                               void**, unsigned) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return answer(library, new CUlib_st{kernels_in(std::string(std::istreambuf_iterator<char>(file), {}).c_str())});
}

CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary library) {
  if (!library->kernels.empty()) return answer(count, library->kernels.size());
  refuse("cuLibraryGetKernelCount on anything but a cubin");
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned most, CUlibrary library) {
  for (size_t at = 0; at < most && at < library->kernels.size(); at++) answer(&kernels[at], library->kernels[at]);
  return ok;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return answer(value, function_attribute(which));
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute which, CUkernel, CUdevice) {
  return answer(value, function_attribute(which));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return answer(blocks, kBlocksPerMultiprocessor);
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig*) {
  return answer(clusters, profile().multiprocessors / 2);
}

// With the clusters that are not portable allowed, as they are on Hopper and Blackwell.
CUresult cuOccupancyMaxPotentialClusterSize(int* blocks, CUfunction, const CUlaunchConfig*) {
  return answer(blocks, 16);
}

// Only kernels read a tensor map.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return ok;
}
