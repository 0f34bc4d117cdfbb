// The CuTe DSL links CUDA's runtime statically, and its kernels reach that through exported wrappers.
// build.py points each wrapper at our call of the same name. These are the ones that have no such call.
#include "emulator.h"

using namespace emulator;

extern "C" {

cudaError_t _cudaLaunchKernelEx(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernelExC(config, function, arguments);
}

int cuda_dialect_init_library_once(void** library, int (*create)(void***), int (*load_on_device)(void***, int)) {
  if (*library) return ok;
  int error = create(&library);
  return error ? error : load_on_device(&library, current_device());
}

void cuda_dialect_unload_library_once(void**) {}
const char* cuda_dialect_get_error_name(int code) { return error_text(code); }
}
