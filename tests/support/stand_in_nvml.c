// A stand-in for libnvidia-ml. Each GPU works at a steady rate, and its UUID says what is wrong with it.
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15 };
enum { MEMORY_CLOCK = 2, DRAM_UTILISATION = 10 };
static const double WATTS = 300, PERCENT = 40;

typedef struct { char uuid[100]; double found_at; unsigned readings; } Gpu;
typedef struct { Gpu* gpu; double taken_at; } Sample;
typedef struct { unsigned id; int status; double value; const char* names[3]; } Metric;
typedef struct { unsigned version, count; Sample *older, *newer; Metric metrics[1]; } Request;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int is(const Gpu* gpu, const char* fault) { return strstr(gpu->uuid, fault) != NULL; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char* nvmlErrorString(int status) { return "refused by the stand-in"; }

int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** gpu) {
  *gpu = calloc(1, sizeof(Gpu));
  strncpy((*gpu)->uuid, uuid, sizeof (*gpu)->uuid - 1);
  (*gpu)->found_at = now();
  return is(*gpu, "absent") ? NOT_FOUND : OK;
}

int nvmlDeviceGetMigMode(Gpu* gpu, unsigned* current, unsigned* pending) {
  *current = *pending = is(gpu, "partitioned");
  return is(gpu, "old") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryBusWidth(Gpu* gpu, unsigned* bits) { return *bits = 5120, OK; }

int nvmlDeviceGetClockInfo(Gpu* gpu, int clock, unsigned* megahertz) {
  *megahertz = clock != MEMORY_CLOCK ? 1980 : is(gpu, "unsteady") ? 2500 - gpu->readings : 2500;
  return OK;
}

int nvmlDeviceGetTotalEnergyConsumption(Gpu* gpu, unsigned long long* millijoules) {
  gpu->readings++;
  while (is(gpu, "hangs") && gpu->readings > 2) pause();
  if (is(gpu, "lost") && gpu->readings > 2) return GPU_IS_LOST;
  if (is(gpu, "denied")) return NO_PERMISSION;
  double earlier = is(gpu, "resets") && gpu->readings > 2 ? 0 : 5e12;
  *millijoules = earlier + (is(gpu, "stuck") ? 0 : 1000 * WATTS * (now() - gpu->found_at));
  return OK;
}

int nvmlGpmQueryDeviceSupport(Gpu* gpu, unsigned version_and_answer[2]) {
  version_and_answer[1] = !is(gpu, "old");
  return version_and_answer[0] == 1 ? OK : INVALID_ARGUMENT;
}

int nvmlGpmSampleAlloc(Sample** sample) { return *sample = calloc(1, sizeof(Sample)), OK; }

int nvmlGpmSampleGet(Gpu* gpu, Sample* sample) {
  if (is(gpu, "denied")) return NO_PERMISSION;
  if (is(gpu, "lost") && gpu->readings > 1) return GPU_IS_LOST;
  *sample = (Sample){gpu, now()};
  return OK;
}

int nvmlGpmMetricsGet(Request* request) {
  Gpu* gpu = request->older->gpu;
  double apart = request->newer->taken_at - request->older->taken_at;
  if (request->version != 1 || request->count != 1 || !gpu || gpu != request->newer->gpu || apart < 0.1)
    return INVALID_ARGUMENT;
  Metric* metric = request->metrics;
  metric->status = metric->id != DRAM_UTILISATION || is(gpu, "unmetered") ? NOT_SUPPORTED : OK;
  metric->value = is(gpu, "stuck") ? 0 : is(gpu, "wild") ? 250 : PERCENT;
  return OK;
}
