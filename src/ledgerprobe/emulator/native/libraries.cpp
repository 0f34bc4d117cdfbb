// cuBLAS and NCCL choose their kernels in closed or timed code, so here each call stands for one kernel.
// A call is declared only as far as the last argument that it uses.
#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

using Opaque = void*;

struct Blas {
  CUstream stream = nullptr;
};

struct UniqueId {
  char bytes[128];
};

constexpr size_t kHeuristicResultBytes = 96;
constexpr int kNcclVersion = 23007;

int product(CUstream stream) {
  Lock lock;
  bool splits = script().splits_products;
  if (splits) enqueue(stream, {CU_GRAPH_NODE_TYPE_MEMSET, kernel_named("memset")});
  launch(stream, kernel_named("emulated_cublas_gemm"));
  if (splits) launch(stream, kernel_named("emulated_cublas_splitKreduce_kernel"));
  return ok;
}

int collective(const char* name, CUstream stream) {
  launch(stream, kernel_named(std::string("emulated_nccl_") + name));
  return ok;
}

}  // namespace

#define SUCCEEDS(call) int call() { return ok; }
#define MAKES_A_HANDLE(call) int call(Opaque* handle) { return answer(handle, new_handle<Opaque>()); }
#define MULTIPLIES(call) int call(void* blas) { return product(static_cast<Blas*>(blas)->stream); }

extern "C" {

int cublasCreate_v2(Opaque* blas) { return answer(blas, new Blas); }
int cublasSetStream_v2(Opaque blas, CUstream stream) { return answer(&static_cast<Blas*>(blas)->stream, stream); }
int cublasGetMathMode(Opaque, int* mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(Opaque, int* mode) { return answer(mode, 0); }
const char* cublasGetStatusString(int code) { return error_text(code ? -1 : 0); }
size_t cublasLtGetVersion() { return kCudaVersion * 10; }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetWorkspace_v2)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemv_v2)

MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatmulAlgoInit)
SUCCEEDS(cublasLtMatmulAlgoConfigSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceInit_internal)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)

int cublasLtMatmulAlgoGetHeuristic(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, int, Opaque results,
                                   int* found) {
  memset(results, 0, kHeuristicResultBytes);
  return answer(found, 1);
}

// An engine may name the algorithm that it wants, and ask whether that suits the product.
int cublasLtMatmulAlgoCheck(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque result) {
  memset(result, 0, kHeuristicResultBytes);
  return ok;
}

int cublasLtMatmul(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque,
                   Opaque, Opaque, size_t, CUstream stream) {
  return product(stream);
}

int ncclGetVersion(int* version) { return answer(version, kNcclVersion); }
int ncclGetUniqueId(Opaque id) { return answer(static_cast<UniqueId*>(id), UniqueId{{1}}); }
int ncclCommGetAsyncError(Opaque, int* error) { return answer(error, 0); }
const char* ncclGetErrorString(int code) { return error_text(code ? -1 : 0); }
const char* ncclGetLastError() { return error_text(-1); }
MAKES_A_HANDLE(ncclCommInitRank)
MAKES_A_HANDLE(ncclCommInitRankConfig)
MAKES_A_HANDLE(ncclCommInitRankScalable)
int ncclCommSplit(Opaque, int, int, Opaque* part) { return answer(part, new_handle<Opaque>()); }
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommWindowRegister)
SUCCEEDS(ncclCommWindowDeregister)
SUCCEEDS(ncclCommQueryProperties)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)

int ncclAllReduce(Opaque, Opaque, size_t, int, int, Opaque, CUstream on) { return collective("AllReduce", on); }
int ncclReduceScatter(Opaque, Opaque, size_t, int, int, Opaque, CUstream on) { return collective("ReduceScatter", on); }
int ncclReduce(Opaque, Opaque, size_t, int, int, int, Opaque, CUstream on) { return collective("Reduce", on); }
int ncclAllGather(Opaque, Opaque, size_t, int, Opaque, CUstream on) { return collective("AllGather", on); }
int ncclAlltoAll(Opaque, Opaque, size_t, int, Opaque, CUstream on) { return collective("AlltoAll", on); }
int ncclBroadcast(Opaque, Opaque, size_t, int, int, Opaque, CUstream on) { return collective("Broadcast", on); }
int ncclBcast(Opaque, size_t, int, int, Opaque, CUstream on) { return collective("Broadcast", on); }
int ncclSend(Opaque, size_t, int, int, Opaque, CUstream on) { return collective("Send", on); }
int ncclRecv(Opaque, size_t, int, int, Opaque, CUstream on) { return collective("Recv", on); }
}
