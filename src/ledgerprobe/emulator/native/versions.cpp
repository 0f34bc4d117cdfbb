// The calls whose forms differ between CUDA 12 and 13. The library is built for the one that the engine brings.
#include "emulator.h"

using namespace emulator;

namespace {

cudaError_t capture_info(CUstream stream, cudaStreamCaptureStatus* status, unsigned long long* id, CUgraph* graph,
                         const CUgraphNode** frontier, const cudaGraphEdgeData** edges, size_t* count) {
  return cudaError_t(cuStreamGetCaptureInfo_v3(stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                                               reinterpret_cast<cuuint64_t*>(id), graph, frontier,
                                               reinterpret_cast<const CUgraphEdgeData**>(edges), count));
}

}  // namespace

#if CUDA_VERSION >= 13000

cudaError_t cudaStreamGetCaptureInfo(CUstream stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     CUgraph* graph, const CUgraphNode** frontier, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return capture_info(stream, status, id, graph, frontier, edges, count);
}

CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return ok; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return ok; }

#else

cudaError_t cudaStreamGetCaptureInfo(CUstream stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     CUgraph* graph, const CUgraphNode** frontier, size_t* count) {
  return capture_info(stream, status, id, graph, frontier, nullptr, count);
}

cudaError_t cudaStreamGetCaptureInfo_v3(CUstream stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                        CUgraph* graph, const CUgraphNode** frontier, const cudaGraphEdgeData** edges,
                                        size_t* count) {
  return capture_info(stream, status, id, graph, frontier, edges, count);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** frontier, size_t* count) {
  return cuStreamGetCaptureInfo_v3(stream, status, id, graph, frontier, nullptr, count);
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, size_t* count) {
  return cuGraphGetEdges_v2(graph, from, to, nullptr, count);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}

#endif
