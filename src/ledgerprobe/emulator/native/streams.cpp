// Streams, events and graphs. Work is done as soon as it is enqueued, unless its stream is capturing or time is kept.
#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "emulator.h"

using namespace emulator;

struct CUgraphNode_st {
  Work work;
  std::vector<CUgraphNode> parents;
  size_t index;
  CUstream branch;  // null on the stream that began the capture
};

struct CUgraph_st {
  unsigned long long capture_id;
  CUstream origin;
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  struct Node {
    Work work;
    std::vector<size_t> parents;
    CUstream branch;
  };
  uint64_t id;
  std::vector<Node> nodes;
  std::string log_lines = "replay\n";  // all that a replay does unless time is kept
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

void run(CUstream stream, const Work& work) {
  Span span;
  if (keeps_time()) {
    trace_call(work);
    span = latest_on(stream) = span_after(latest_on(stream), now_ns(), work);
    trace_work(work, span, stream);
  }
  if (is_logging()) write_log(log_line("direct", work, span));
}

// Branches run side by side. Real nodes' ids have gaps, so ours do.
void replay_in_time(const CUgraphExec_st& graph, CUstream stream) {
  trace_call({CU_GRAPH_NODE_TYPE_GRAPH});
  const uint64_t launched_ns = now_ns();
  const Span entry = {0, latest_on(stream).end_ns};
  std::vector<Span> spans;
  std::string lines = "replay\n";
  for (const auto& [work, parents, branch] : graph.nodes) {
    Span before = entry;
    for (size_t parent : parents)
      if (spans[parent].end_ns > before.end_ns) before = spans[parent];
    if (branch || parents.size() != 1 || graph.nodes[parents[0]].branch) before.own_ns = 0;  // no early launch
    const Span& span = spans.emplace_back(span_after(before, launched_ns, work));
    trace_work(work, span, branch ? branch : stream, graph.id << 32 | (spans.size() + spans.size() / 5));
    if (span.end_ns > latest_on(stream).end_ns) latest_on(stream) = {0, span.end_ns};
    if (is_logging()) lines += log_line("graph", work, span);
  }
  if (is_logging()) write_log(lines);
}

uint64_t free_ns(CUstream stream) {
  Lock lock;
  return keeps_time() ? latest_on(stream).end_ns : 0;
}

bool is_capturing(CUstream stream) {
  Lock lock;
  return capture_on(stream);
}

}  // namespace

struct CUevent_st {
  unsigned long long capture_id = 0;
  Position position;
  uint64_t reached_ns = 0;
};

bool emulator::enqueue(CUstream stream, const Work& work) {
  Lock lock;
  Position* capture = capture_on(stream);
  if (capture) {
    auto& nodes = capture->graph->nodes;
    nodes.push_back({work, capture->frontier, nodes.size(), stream == capture->graph->origin ? nullptr : stream});
    capture->frontier = {&nodes.back()};
  } else {
    run(stream, work);
  }
  return !capture;
}

cudaError_t cudaStreamCreate(CUstream* stream) { return answer(stream, new_handle<CUstream>()); }
cudaError_t cudaStreamCreateWithFlags(CUstream* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(CUstream* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(CUstream) { return ok; }
cudaError_t cudaStreamGetPriority(CUstream, int* priority) { return answer(priority, 0); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return ok; }

// Waiting during a capture fails here as it does on a GPU.
cudaError_t cudaStreamSynchronize(CUstream stream) {
  if (is_capturing(stream)) return cudaErrorStreamCaptureUnsupported;
  wait_until(free_ns(stream));
  return ok;
}

cudaError_t cudaStreamQuery(CUstream stream) {
  if (is_capturing(stream)) return cudaErrorStreamCaptureUnsupported;
  return free_ns(stream) > now_ns() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  wait_until(device_free_ns());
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
cudaError_t cudaEventQuery(CUevent event) { return event->reached_ns > now_ns() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(CUevent event) {
  wait_until(event->reached_ns);
  return ok;
}

cudaError_t cudaEventElapsedTime(float* ms, CUevent start, CUevent end) {
  Lock lock;
  if (!script().unit_ns) return answer(ms, kElapsedMs);
  if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
  return answer(ms, int64_t(end->reached_ns - start->reached_ns) / 1e6);
}

cudaError_t cudaEventDestroy(CUevent event) {
  delete event;
  return ok;
}

cudaError_t cudaEventRecord(CUevent event, CUstream stream) {
  Lock lock;
  Position* capture = capture_on(stream);
  *event = capture ? CUevent_st{capture->graph->capture_id, *capture} : CUevent_st{};
  if (!capture) event->reached_ns = std::max(free_ns(stream), now_ns());
  return ok;
}

// Waiting for an event of an open capture draws the stream into that capture.
cudaError_t cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock;
  if (keeps_time() && event->reached_ns > latest_on(stream).end_ns) latest_on(stream) = {0, event->reached_ns};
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
  lasting<CapturingStreams>()[stream].graph = new CUgraph_st{++captures, stream, {}};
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

// This form has one name in CUDA 12 and 13. versions.cpp has the others.
CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** frontier, const CUgraphEdgeData** edges, size_t* count) {
  Lock lock;
  thread_local std::vector<CUgraphEdgeData> plain_edges;
  Position* capture = capture_on(stream);
  answer(status, capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
  if (!capture) return answer(count, 0);
  plain_edges.resize(capture->frontier.size());
  answer(id, capture->graph->capture_id);
  answer(graph, capture->graph);
  answer(frontier, capture->frontier.data());
  answer(edges, plain_edges.data());
  return answer(count, capture->frontier.size());
}

cudaError_t cudaStreamIsCapturing(CUstream stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  // The driver promises no order, so ours is not the one of capture.
  for (size_t index = 0; nodes && index < *count; index++) nodes[index] = &graph->nodes.rbegin()[index];
  return ok;
}

cudaError_t cudaGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  Lock lock;
  static uint64_t executables = 0;
  *executable = new CUgraphExec_st{++executables};
  for (const CUgraphNode_st& node : graph->nodes) {
    std::vector<size_t> parents;
    for (CUgraphNode parent : node.parents) parents.push_back(parent->index);
    (*executable)->nodes.push_back({node.work, parents, node.branch});
    if (is_logging()) (*executable)->log_lines += log_line("graph", node.work);
  }
  return ok;
}

cudaError_t cudaGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(CUgraphExec executable, CUstream stream) {
  Lock lock;
  if (capture_on(stream)) enqueue(stream, {CU_GRAPH_NODE_TYPE_GRAPH, kernel_named("child graph")});
  else if (keeps_time()) replay_in_time(*executable, stream);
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
CUresult cuStreamCreate(CUstream* stream, unsigned) { return CUresult(cudaStreamCreate(stream)); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return ok; }
CUresult cuStreamSynchronize(CUstream stream) { return CUresult(cudaStreamSynchronize(stream)); }
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) { return answer(type, node->work.type); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v3(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return CUresult(cudaGraphGetNodes(graph, nodes, count));
}

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data, size_t* count) {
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
  if (node->work.type != CU_GRAPH_NODE_TYPE_KERNEL) return CUDA_ERROR_INVALID_VALUE;
  const dim3 &grid = node->work.grid, &block = node->work.block;
  *parameters = {reinterpret_cast<CUfunction>(node->work.kernel), grid.x, grid.y, grid.z, block.x, block.y, block.z};
  return ok;
}
