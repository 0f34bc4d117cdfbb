// The device's own log of launches, which shares nothing with the probe.
// Each process writes to $LEDGERPROBE_DEVICE_LOG.<pid>. A line has five fields between tabs: `direct` or `graph`,
// `kernel` or `copy`, the name, the grid and the block. A line `replay` comes before each graph's lines.
// Where a test has scripted durations, two more fields give the work's own nanoseconds and when it ended.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "emulator.h"

namespace emulator {
namespace {

const char* log_prefix() {
  static const char* prefix = getenv("LEDGERPROBE_DEVICE_LOG");
  return prefix;
}

std::string text_of(dim3 size) {
  return std::to_string(size.x) + ',' + std::to_string(size.y) + ',' + std::to_string(size.z);
}

}  // namespace

bool is_logging() { return log_prefix() && *log_prefix(); }

std::string log_line(const char* how, const Work& work, const Span& span) {
  bool is_copy = work.type == CU_GRAPH_NODE_TYPE_MEMCPY || work.type == CU_GRAPH_NODE_TYPE_MEMSET;
  const char* kind = is_copy ? "\tcopy\t" : "\tkernel\t";
  std::string line = how + (kind + work.kernel->name) + '\t' + text_of(work.grid) + '\t' + text_of(work.block);
  if (span.own_ns && script().unit_ns) line += '\t' + std::to_string(span.own_ns) + '\t' + std::to_string(span.end_ns);
  return line + '\n';
}

// Unbuffered and appended, so that the engine's process may add marks of its own.
void write_log(const std::string& lines) {
  Lock lock;
  static pid_t owner = 0;
  static int file = -1;
  if (owner != getpid()) {
    owner = getpid();
    std::string path = std::string(log_prefix()) + '.' + std::to_string(owner);
    file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0) perror(("ledgerprobe: " + path).c_str());
  }
  if (file >= 0 && write(file, lines.data(), lines.size()) < 0) {
    perror("ledgerprobe: the emulated GPU's log");
    file = -1;
  }
}

}  // namespace emulator
