// Streams, events and graphs. Work is done as soon as it is enqueued, unless its stream is capturing.
#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "emulator.h"

using namespace emulator;

struct CUgraphNode_st {
  Work work;
  std::vector<CUgraphNode> parents;
};

struct CUgraph_st {
  unsigned long long capture_id;
  std::deque<CUgraphNode_st> nodes;
};

// All that a replay does is write this.
struct CUgraphExec_st {
  std::string log_lines;
};

namespace {

// Every interval is as long as any other, so autotuners take their first candidate, after very few trials.
constexpr float kElapsedMs = 50;

struct Position {
  CUgraph graph = nullptr;             // null outside a capture
  std::vector<CUgraphNode> frontier;  // what the next node depends on
};
using CapturingStreams = std::unordered_map<CUstream, Position>;

Position* capture_on(CUstream stream) {
  auto found = lasting<CapturingStreams>().find(stream);
  return found == lasting<CapturingStreams>().end() ? nullptr : &found->second;
}

}  // namespace

struct CUevent_st {
  unsigned long long capture_id = 0;
  Position position;
};

bool emulator::enqueue(CUstream stream, const Work& work) {
  Lock lock;
  Position* capture = capture_on(stream);
  if (capture) {
    capture->graph->nodes.push_back({work, capture->frontier});
    capture->frontier = {&capture->graph->nodes.back()};
  } else if (is_logging()) {
    write_log(log_line("direct", work));
  }
  return !capture;
}

cudaError_t cudaStreamCreate(CUstream* stream) { return answer(stream, new_handle<CUstream>()); }
cudaError_t cudaStreamCreateWithFlags(CUstream* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(CUstream* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(CUstream) { return ok; }
cudaError_t cudaStreamGetPriority(CUstream, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(CUstream stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return ok; }

// Waiting during a capture fails here as it does on a GPU.
cudaError_t cudaStreamSynchronize(CUstream stream) {
  Lock lock;
  return capture_on(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  return lasting<CapturingStreams>().empty() ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaLaunchHostFunc(CUstream, cudaHostFn_t function, void* data) {
  function(data);
  return ok;
}

cudaError_t cudaEventCreate(CUevent* event) { return answer(event, new CUevent_st); }
cudaError_t cudaEventCreateWithFlags(CUevent* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(CUevent) { return ok; }
cudaError_t cudaEventSynchronize(CUevent) { return ok; }
cudaError_t cudaEventElapsedTime(float* ms, CUevent, CUevent) { return answer(ms, kElapsedMs); }

cudaError_t cudaEventDestroy(CUevent event) {
  delete event;
  return ok;
}

cudaError_t cudaEventRecord(CUevent event, CUstream stream) {
  Lock lock;
  Position* capture = capture_on(stream);
  *event = capture ? CUevent_st{capture->graph->capture_id, *capture} : CUevent_st{};
  return ok;
}

// Waiting for an event of an open capture draws the stream into that capture.
cudaError_t cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock;
  auto& capturing = lasting<CapturingStreams>();
  auto is_its_capture = [&](auto& entry) { return entry.second.graph->capture_id == event->capture_id; };
  if (std::none_of(capturing.begin(), capturing.end(), is_its_capture)) return ok;
  Position& own = capturing[stream];
  own.graph = event->position.graph;
  for (CUgraphNode node : event->position.frontier)
    if (!std::count(own.frontier.begin(), own.frontier.end(), node)) own.frontier.push_back(node);
  return ok;
}

cudaError_t cudaStreamBeginCapture(CUstream stream, cudaStreamCaptureMode) {
  Lock lock;
  static unsigned long long captures = 0;
  if (capture_on(stream)) return cudaErrorIllegalState;
  lasting<CapturingStreams>()[stream].graph = new CUgraph_st{++captures, {}};
  return ok;
}

cudaError_t cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  Lock lock;
  if (!capture_on(stream)) return cudaErrorIllegalState;
  *graph = capture_on(stream)->graph;
  auto& capturing = lasting<CapturingStreams>();
  for (auto entry = capturing.begin(); entry != capturing.end();)
    entry = entry->second.graph == *graph ? capturing.erase(entry) : std::next(entry);
  return ok;
}

cudaError_t cudaStreamIsCapturing(CUstream stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(CUstream stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     CUgraph* graph, const CUgraphNode** frontier, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  Lock lock;
  thread_local std::vector<cudaGraphEdgeData> plain_edges;
  Position* capture = capture_on(stream);
  answer(status, capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
  if (!capture) return answer(count, 0);
  plain_edges.resize(capture->frontier.size());
  answer(id, capture->graph->capture_id);
  answer(graph, capture->graph);
  answer(frontier, capture->frontier.data());
  answer(edges, plain_edges.data());
  return answer(count, capture->frontier.size());
}

cudaError_t cudaGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  // The driver promises no order, so ours is not the one of capture.
  for (size_t index = 0; nodes && index < *count; index++) nodes[index] = &graph->nodes.rbegin()[index];
  return ok;
}

cudaError_t cudaGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  *executable = new CUgraphExec_st{"replay\n"};
  if (is_logging())
    for (const CUgraphNode_st& node : graph->nodes) (*executable)->log_lines += log_line("graph", node.work);
  return ok;
}

cudaError_t cudaGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(CUgraphExec executable, CUstream stream) {
  Lock lock;
  if (capture_on(stream)) enqueue(stream, {CU_GRAPH_NODE_TYPE_GRAPH, kernel_named("child graph")});
  else if (is_logging()) write_log(executable->log_lines);
  return ok;
}

cudaError_t cudaGraphDestroy(CUgraph graph) {
  delete graph;
  return ok;
}

cudaError_t cudaGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  return ok;
}

// The driver's handles, codes and structures are the runtime's under other names.
CUresult cuCtxSynchronize() { return CUresult(cudaDeviceSynchronize()); }
CUresult cuStreamSynchronize(CUstream stream) { return CUresult(cudaStreamSynchronize(stream)); }
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) { return answer(type, node->work.type); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** frontier, const CUgraphEdgeData** edges, size_t* count) {
  return CUresult(cudaStreamGetCaptureInfo(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status),
                                           reinterpret_cast<unsigned long long*>(id), graph, frontier,
                                           reinterpret_cast<const cudaGraphEdgeData**>(edges), count));
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return CUresult(cudaGraphGetNodes(graph, nodes, count));
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data, size_t* count) {
  size_t found = 0;
  for (CUgraphNode_st& node : graph->nodes)
    for (CUgraphNode parent : node.parents) {
      if (from && found == *count) return ok;
      if (from) from[found] = parent, to[found] = &node;
      if (data) data[found] = {};
      found++;
    }
  return answer(count, found);
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters) {
  const auto& [type, kernel, grid, block] = node->work;
  if (type != CU_GRAPH_NODE_TYPE_KERNEL) return CUDA_ERROR_INVALID_VALUE;
  *parameters = {reinterpret_cast<CUfunction>(kernel), grid.x, grid.y, grid.z, block.x, block.y, block.z};
  return ok;
}
