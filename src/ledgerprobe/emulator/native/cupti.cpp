// CUPTI's activity records, which is how torch.profiler learns of launches and of the device's work.
// The calls that only turn a number into its name need no device, and are left to NVIDIA's library.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <unordered_map>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

// No real context has this number, so every record shows that its times are made up. The trace reader knows it.
constexpr uint32_t kEmulatedContext = 0x454d554c;
constexpr uint32_t kDefaultStream = 7;
// With room to spare, since a reader built on newer headers takes a record to be longer.
constexpr size_t kRecordBytes = 320;
static_assert(sizeof(CUpti_ActivityKernel9) <= kRecordBytes);
constexpr uint64_t kCalibrationNs = 20'000'000;

// The subscriber's clock, which for torch.profiler counts the processor's cycles.
struct ClientClock {
  CUpti_TimestampCallbackFunc read = nullptr;
  uint64_t first_ticks = 0, first_ns = 0, ticks = 0, ns = 0;

  // Of several readings, the one that was least interrupted.
  void compare() {
    for (uint64_t attempt = 0, least = -1; attempt < 20; attempt++) {
      uint64_t before = now_ns(), reading = read(), after = now_ns();
      if (after - before < least) least = after - before, ticks = reading, ns = before + least / 2;
    }
  }

  uint64_t at(uint64_t time_ns) const {
    return read ? ticks + int64_t(int64_t(time_ns - ns) * (double(ticks - first_ticks) / (ns - first_ns))) : time_ns;
  }
};

struct Subscriber {
  bool is_taken = false;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  std::set<CUpti_ActivityKind> kinds;
  ClientClock clock;
  uint8_t* buffer = nullptr;
  size_t capacity = 0, filled = 0, dropped = 0, device_records = 0;
  uint32_t correlation = 0;
  std::unordered_map<CUstream, uint32_t> streams = {{nullptr, kDefaultStream}};
};
Subscriber& subscriber() { return lasting<Subscriber>(); }

thread_local std::unordered_map<int, std::vector<uint64_t>> external_ids;

void hand_over() {
  Subscriber& to = subscriber();
  if (to.buffer) to.complete(nullptr, 0, to.buffer, to.capacity, to.filled);
  to.buffer = nullptr, to.capacity = to.filled = 0;
}

// A record that is not wanted, or has no room, is filled in where nobody reads it.
template <class Record>
Record& new_record(CUpti_ActivityKind kind) {
  static Record unread;
  Subscriber& to = subscriber();
  if (!to.request || !to.kinds.count(kind)) return unread;
  if (to.filled + kRecordBytes > to.capacity) {
    size_t most_records = 0;
    hand_over();
    to.request(&to.buffer, &to.capacity, &most_records);
    if (!to.buffer || to.capacity < kRecordBytes) return to.dropped++, unread;
  }
  auto& record = *static_cast<Record*>(memset(to.buffer + to.filled, 0, kRecordBytes));
  to.filled += kRecordBytes;
  record.kind = kind;
  return record;
}

template <class Record>
Record& device_record(CUpti_ActivityKind kind, const Span& span, CUstream stream, uint64_t graph_node) {
  Subscriber& to = subscriber();
  Record& record = new_record<Record>(kind);
  record.start = to.clock.at(span.start_ns), record.end = to.clock.at(span.end_ns);
  record.deviceId = current_device(), record.contextId = kEmulatedContext;
  record.streamId = to.streams.try_emplace(stream, kDefaultStream + to.streams.size()).first->second;
  record.correlationId = to.correlation;
  record.graphId = graph_node >> 32, record.graphNodeId = graph_node;
  return record;
}

void trace_kernel(const char* name, const Work& work, const Span& span, CUstream stream, uint64_t graph_node) {
  auto& record = device_record<CUpti_ActivityKernel9>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, span, stream, graph_node);
  record.name = name, record.registersPerThread = 32;
  record.gridX = work.grid.x, record.gridY = work.grid.y, record.gridZ = work.grid.z;
  record.blockX = work.block.x, record.blockY = work.block.y, record.blockZ = work.block.z;
}

CUpti_ActivityMemoryKind memory_kind(cudaMemoryType type) {
  if (type == cudaMemoryTypeUnregistered) return CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
  return type == cudaMemoryTypeHost ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
}

CUpti_ActivityMemcpyKind copy_kind(const Work& work) {
  bool to_device = work.to == cudaMemoryTypeDevice;
  if (work.from == cudaMemoryTypeDevice) return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
  return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
}

CUpti_CallbackId call_of(const Work& work) {
  if (work.by_driver) return CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel;
  switch (work.type) {
    case CU_GRAPH_NODE_TYPE_GRAPH: return CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000;
    case CU_GRAPH_NODE_TYPE_MEMCPY: return CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020;
    case CU_GRAPH_NODE_TYPE_MEMSET: return CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020;
    default: return CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000;
  }
}

}  // namespace

bool emulator::is_tracing() { return subscriber().kinds.count(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL); }

void emulator::trace_call(const Work& work) {
  if (!is_tracing()) return;
  Subscriber& to = subscriber();
  to.correlation++;
  for (const auto& [kind, ids] : external_ids) {
    if (ids.empty()) continue;
    auto& link = new_record<CUpti_ActivityExternalCorrelation>(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION);
    link.externalKind = CUpti_ExternalCorrelationKind(kind), link.externalId = ids.back();
    link.correlationId = to.correlation;
  }
  auto& call = new_record<CUpti_ActivityAPI>(work.by_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME);
  call.cbid = call_of(work), call.correlationId = to.correlation;
  call.processId = getpid(), call.threadId = uint32_t(pthread_self());
  call.start = to.clock.read ? to.clock.read() : now_ns(), call.end = call.start + 10;
}

void emulator::trace_work(const Work& work, const Span& span, CUstream stream, uint64_t graph_node) {
  if (!is_tracing()) return;
  const Script& asked = script();
  if (asked.drop_every && ++subscriber().device_records % asked.drop_every == 0) {
    subscriber().dropped++;
  } else if (work.type == CU_GRAPH_NODE_TYPE_MEMSET) {
    auto& record = device_record<CUpti_ActivityMemset4>(CUPTI_ACTIVITY_KIND_MEMSET, span, stream, graph_node);
    record.bytes = work.bytes, record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  } else if (work.type != CU_GRAPH_NODE_TYPE_MEMCPY) {
    trace_kernel(work.kernel->name.c_str(), work, span, stream, graph_node);
  } else if (graph_node && asked.copies_as_kernels) {
    // The driver moves whole 128-byte pieces with one kernel, and what is left with another.
    const bool has_body = work.bytes >= 128, has_rest = work.bytes % 128;
    const uint64_t middle_ns = has_body && has_rest ? span.start_ns + span.own_ns / 2 : has_body ? span.end_ns : span.start_ns;
    if (has_body) trace_kernel("memcpy128", work, {span.start_ns, middle_ns}, stream, graph_node);
    if (has_rest) trace_kernel("memcpy32_post", work, {middle_ns, span.end_ns}, stream, graph_node);
  } else {
    auto& record = device_record<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, span, stream, graph_node);
    record.bytes = work.bytes, record.copyKind = copy_kind(work);
    record.srcKind = memory_kind(work.from), record.dstKind = memory_kind(work.to);
  }
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc, void*) {
  Lock lock;
  if (subscriber().is_taken) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber().is_taken = true;
  return answer(handle, &subscriber());
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  Lock lock;
  return answer(&subscriber().is_taken, false);
}

CUptiResult cuptiFinalize() {
  Lock lock;
  hand_over();
  subscriber().kinds.clear();
  return cuptiUnsubscribe(nullptr);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  Lock lock;
  subscriber().request = request, subscriber().complete = complete;
  return ok;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc read) {
  Lock lock;
  ClientClock& clock = subscriber().clock;
  if (clock.read != read) {
    clock.read = read;
    clock.compare();
    clock.first_ticks = clock.ticks, clock.first_ns = clock.ns;
    wait_until(clock.ns + kCalibrationNs);
  }
  clock.compare();
  return ok;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  Lock lock;
  subscriber().kinds.insert(kind);
  return ok;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  Lock lock;
  subscriber().kinds.erase(kind);
  return ok;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  Lock lock;
  hand_over();
  return ok;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t filled, CUpti_Activity** record) {
  size_t offset = *record ? reinterpret_cast<uint8_t*>(*record) - buffer + kRecordBytes : 0;
  return offset < filled ? answer(record, buffer + offset) : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  Lock lock;
  *dropped = subscriber().dropped;
  return answer(&subscriber().dropped, 0);
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external_ids[kind].push_back(id);
  return ok;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* id) {
  std::vector<uint64_t>& ids = external_ids[kind];
  if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  const uint64_t last = ids.back();
  ids.pop_back();
  return answer(id, last);
}

// No callback is ever made, and no other calls than launches are recorded.
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) { return ok; }
CUptiResult cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain) { return ok; }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return ok; }
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId, uint8_t) { return ok; }
CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t) { return ok; }
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t*, void*) { return ok; }
