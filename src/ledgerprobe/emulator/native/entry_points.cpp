// Finding a call by its name, and the errors of those that the emulator lacks. build.py writes a refusal for each.
#include <dlfcn.h>

#include <cstdio>
#include <set>

#include "emulator.h"

using namespace emulator;

namespace {

thread_local const char* last_refusal = nullptr;
struct RefusedCalls : std::string {};  // a line for each

// The newest version of the call, unless a caller from before CUDA 12.3 asks for one that had no edges' data then.
void* entry_point(const std::string& name, int caller_version) {
  static void* library = [] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&entry_point), &self);
    return dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  }();
  if (caller_version < 12030 && name == "cuStreamGetCaptureInfo") return dlsym(library, "cuStreamGetCaptureInfo_v2");
  if (caller_version < 12030 && name == "cuGraphGetEdges") return dlsym(library, "cuGraphGetEdges");
  for (const char* version : {"_v4", "_v3", "_v2", ""})
    if (void* found = dlsym(library, (name + version).c_str())) return found;
  return nullptr;
}

}  // namespace

void emulator::refuse(const char* call) {
  Lock lock;
  auto [message, is_new] = lasting<std::set<std::string>>().insert(std::string("the emulated GPU lacks ") + call);
  last_refusal = message->c_str();
  if (!is_new) return;
  fprintf(stderr, "ledgerprobe: %s\n", last_refusal);
  lasting<RefusedCalls>().append(call).append("\n");
}

// The probe asks, so that a run can say what it lacks.
extern "C" void emulated_refusals(char* text, size_t size) {
  Lock lock;
  snprintf(text, size, "%s", lasting<RefusedCalls>().c_str());
}

const char* emulator::error_text(int code) {
  switch (code) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory on the emulated GPU";
    case cudaErrorNoDevice: return "no emulated GPU is visible";
    case cudaErrorInvalidDevice: return "no such emulated GPU; --emulate GPU:COUNT sets how many there are";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return last_refusal ? last_refusal : "an error on the emulated GPU";
  }
}

cudaError_t cudaGetLastError() { return ok; }
cudaError_t cudaPeekAtLastError() { return ok; }
const char* cudaGetErrorString(cudaError_t code) { return error_text(code); }
const char* cudaGetErrorName(cudaError_t code) { return error_text(code); }
CUresult cuGetErrorString(CUresult code, const char** text) { return answer(text, error_text(code)); }
CUresult cuGetErrorName(CUresult code, const char** text) { return answer(text, error_text(code)); }

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = entry_point(name, version);
  return answer(status, *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = entry_point(name, version);
  return answer(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}
