// The made-up time that work takes. It is kept only while a profiler listens, as a trace needs an order, or for a test.
//
// A test sets $LEDGERPROBE_DEVICE_TIMES to words between spaces. It may change them while it runs.
//   unit=N        each piece of work takes 2 to 8 times N nanoseconds, in turn, and events tell that time
//   early         a kernel starts halfway through the one before it, and waits
//   copy-kernels  CUPTI reports a graph's copies as kernels
//   drop=N        CUPTI loses every Nth record of the device
//   split-k       a matrix product is a memset and two kernels
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <unordered_map>

#include "emulator.h"

namespace emulator {
namespace {

constexpr char kVariable[] = "LEDGERPROBE_DEVICE_TIMES";
constexpr uint64_t kUnscriptedNs = 1000;

using LatestWork = std::unordered_map<CUstream, Span>;

uint64_t number_after(const char* text, const char* word) {
  const char* found = strstr(text, word);
  return found ? strtoull(found + strlen(word), nullptr, 10) : 0;
}

}  // namespace

const Script& script() {
  static const bool is_test = getenv(kVariable);
  static Script parsed;
  if (const char* text = is_test ? getenv(kVariable) : nullptr) {
    auto has = [text](const char* word) { return strstr(text, word) != nullptr; };
    parsed = {number_after(text, "unit="), number_after(text, "drop="), has("early"), has("copy-kernels"), has("split-k")};
  }
  return parsed;
}

uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
bool keeps_time() { return is_tracing() || script().unit_ns; }
Span& latest_on(CUstream stream) { return lasting<LatestWork>()[stream]; }

Span span_after(const Span& before, uint64_t ready_ns, const Work& work) {
  static uint64_t count = 0;
  static bool follows_kernel = false;
  const Script& asked = script();
  const bool is_kernel = work.type == CU_GRAPH_NODE_TYPE_KERNEL;
  const uint64_t own_ns = asked.unit_ns ? asked.unit_ns * (2 + count++ % 7) : kUnscriptedNs;
  const uint64_t lead_ns = asked.launches_early && is_kernel && follows_kernel ? before.own_ns / 2 : 0;
  follows_kernel = is_kernel;
  return {std::max(ready_ns, before.end_ns - lead_ns), std::max(ready_ns, before.end_ns) + own_ns, own_ns};
}

uint64_t device_free_ns() {
  Lock lock;
  uint64_t latest = 0;
  for (const auto& [stream, span] : lasting<LatestWork>()) latest = std::max(latest, span.end_ns);
  return latest;
}

void wait_until(uint64_t ns) {
  if (uint64_t now = now_ns(); now < ns) std::this_thread::sleep_for(std::chrono::nanoseconds(ns - now));
}

}  // namespace emulator
