/* An OpenCL layer (cl_loader_layers) that makes the driver below it fail, run short of memory or
 * run slowly. layer.py holds the controls. */
#include "layer.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#include "queue.h"

void *const *below;

/* ---- Controls ---- */

_Atomic int64_t budget = INT64_MAX; /* bytes of the device's own memory */
_Atomic int64_t is_lazy;            /* whether a buffer beyond it fails only when it is written */
_Atomic int64_t spills;             /* whether such a buffer goes to the host's memory instead */
_Atomic int64_t uncounted_bytes;    /* other programs', which the driver reports as free */
_Atomic int64_t item_nanoseconds;   /* how long a work-item takes */
_Atomic int64_t holds_builds, builds_held;
_Atomic int64_t own_bytes, host_bytes, spilled_bytes, events; /* alive now */
_Atomic int64_t buffers_made, events_made, polls, flushes, reads;
/* Once the card is reset, no command runs. Its events then fail, unless the driver hides that and
 * marks them complete, or leaves them pending until something waits. */
_Atomic int64_t is_reset, hides_resets, needs_a_wait;
_Atomic int64_t busy_waits; /* waits and reads that began before the device was done */
_Atomic int64_t longest_launch, backlog, longest_backlog;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  char only[64];
  int64_t skip, times;
  int is_late, code;
  const char *hit;
} plan;
static void *_Atomic failed_event, *_Atomic hollow_buffer, *_Atomic last_queue;

/* After `skip` calls whose names start with `only`, the next `times` of them fail. A late failure
 * is of a command that is accepted, never runs, and has the code as its event's status. */
void arm(const char *only, int64_t skip, int64_t times, int is_late, int code) {
  pthread_mutex_lock(&lock);
  strncpy(plan.only, only, sizeof plan.only - 1);
  plan.skip = skip, plan.times = times, plan.is_late = is_late, plan.code = code, plan.hit = NULL;
  pthread_mutex_unlock(&lock);
}

/* The first function that failed, or NULL. */
const char *disarm(void) {
  pthread_mutex_lock(&lock);
  const char *hit = plan.hit;
  plan.times = 0;
  pthread_mutex_unlock(&lock);
  return hit;
}

/* Stands in for the restart that a lost device needs. */
void revive(ag_device *device) {
  ((int (*)(void *))below[AT_clFinish])(device->queue);
  while (device->retired < device->issued) {
    void *event = device->commands[++device->retired % MOST_COMMANDS].event;
    if (event) events--, ((int (*)(void *))below[AT_clReleaseEvent])(event);
  }
  device->receipts = 0;
  device->lost = 0;
}

static int fault(const char *name, int can_be_late, int *is_late) {
  int code = 0;
  pthread_mutex_lock(&lock);
  if (plan.times && !strncmp(name, plan.only, strlen(plan.only)) && (can_be_late || !plan.is_late) &&
      plan.skip-- <= 0) {
    plan.times--;
    code = plan.code;
    if (is_late) *is_late = plan.is_late;
    /* A card that is gone no longer writes to the host's memory. */
    if (!plan.hit && plan.times && !*plan.only && last_queue)
      ((int (*)(void *))below[AT_clFinish])(last_queue);
    if (!plan.hit) plan.hit = name;
  }
  pthread_mutex_unlock(&lock);
  return code;
}

static void rest(int64_t nanoseconds) {
  struct timespec left = {nanoseconds / 1000000000, nanoseconds % 1000000000};
  while (nanosleep(&left, &left)) continue;
}

/* ---- Calls ---- */

#define FAIL_OR(name, ...)                  \
  const int code = fault(#name, 0, NULL);   \
  return code ? code : BELOW(name)(__VA_ARGS__)

#define NOTHING_OR(name, ...)                      \
  const int code = fault(#name, 0, NULL);          \
  if (code && error) *error = code;                \
  return code ? NULL : BELOW(name)(__VA_ARGS__, error)

static void *clCreateContext(void *a, uint32_t b, void *c, void *d, void *e, int *error) {
  NOTHING_OR(clCreateContext, a, b, c, d, e);
}
static void *clCreateCommandQueue(void *a, void *b, uint64_t c, int *error) {
  NOTHING_OR(clCreateCommandQueue, a, b, c);
}
static void *clCreateCommandQueueWithProperties(void *a, void *b, void *c, int *error) {
  NOTHING_OR(clCreateCommandQueueWithProperties, a, b, c);
}
static void *clCreateProgramWithSource(void *a, uint32_t b, void *c, void *d, int *error) {
  NOTHING_OR(clCreateProgramWithSource, a, b, c, d);
}
static void *clCreateProgramWithBinary(void *a, uint32_t b, void *c, void *d, void *e, void *f, int *error) {
  NOTHING_OR(clCreateProgramWithBinary, a, b, c, d, e, f);
}
static void *clCreateKernel(void *a, void *b, int *error) { NOTHING_OR(clCreateKernel, a, b); }
static int clGetProgramInfo(void *a, uint32_t b, size_t c, void *d, void *e) {
  FAIL_OR(clGetProgramInfo, a, b, c, d, e);
}
static int clSetKernelArg(void *a, uint32_t b, size_t c, void *d) { FAIL_OR(clSetKernelArg, a, b, c, d); }
static int clFlush(void *queue) {
  flushes++;
  FAIL_OR(clFlush, queue);
}

static int clBuildProgram(void *a, uint32_t b, void *c, void *d, void *e, void *f) {
  builds_held++;
  while (holds_builds) rest(1000000);
  builds_held--;
  if (refuses_options(d)) return INVALID_BUILD_OPTIONS;
  FAIL_OR(clBuildProgram, a, b, c, d, e, f);
}

/* Swaps an entry of the list of buffers that were meant for the card and are in the host's memory. */
static int swap_spilled(void *old, void *new) {
  static void *_Atomic spilled[4096];
  for (size_t i = 0; i < sizeof spilled / sizeof *spilled; i++)
    if (atomic_compare_exchange_strong(&spilled[i], &(void *){old}, new)) return 1;
  return 0;
}

static void *clCreateBuffer(void *context, uint64_t flags, size_t bytes, void *host, int *error) {
  const int is_own = !(flags & CL_MEM_ALLOC_HOST_PTR), fits = !is_own || own_bytes + (int64_t)bytes <= budget;
  if (is_too_large(bytes)) *error = INVALID_BUFFER_SIZE;
  else *error = fits || is_lazy || spills ? fault("clCreateBuffer", 0, NULL) : NO_MEMORY;
  if (*error) return NULL;
  void *buffer = BELOW(clCreateBuffer)(context, flags, bytes, host, error);
  if (!buffer) return NULL;
  const int is_spilled = !fits && spills && swap_spilled(NULL, buffer);
  *(is_spilled ? &spilled_bytes : is_own ? &own_bytes : &host_bytes) += (int64_t)bytes;
  hollow_buffer = fits || is_spilled ? NULL : buffer;
  buffers_made++;
  return buffer;
}

static int clReleaseMemObject(void *buffer) {
  int (*ask)(void *, uint32_t, size_t, void *, void *) = below[AT_clGetMemObjectInfo];
  uint64_t flags = 0, bytes = 0;
  ask(buffer, MEM_FLAGS, sizeof flags, &flags, NULL);
  ask(buffer, MEM_SIZE, sizeof bytes, &bytes, NULL);
  if (spilled_bytes && swap_spilled(buffer, NULL)) spilled_bytes -= (int64_t)bytes;
  else *(flags & CL_MEM_ALLOC_HOST_PTR ? &host_bytes : &own_bytes) -= (int64_t)bytes;
  return BELOW(clReleaseMemObject)(buffer);
}

/* ---- Events ---- */

static int clRetainEvent(void *event) {
  const int code = fault("clRetainEvent", 0, NULL);
  events += !code;
  return code ? code : BELOW(clRetainEvent)(event);
}

static int clReleaseEvent(void *event) {
  events--;
  return BELOW(clReleaseEvent)(event);
}

static int clWaitForEvents(uint32_t count, void *const *list) {
  int code = fault("clWaitForEvents", 0, NULL);
  busy_waits += backlog > 0;
  if (is_reset && !hides_resets) return needs_a_wait = 0, WAITED_FOR_A_FAILURE;
  if (!code) code = BELOW(clWaitForEvents)(count, list);
  return !code && *list == failed_event ? WAITED_FOR_A_FAILURE : code;
}

static int clGetEventInfo(void *event, uint32_t what, size_t bytes, int *answer, void *written) {
  int code = fault("clGetEventInfo", 0, NULL);
  if (!code) code = BELOW(clGetEventInfo)(event, what, bytes, answer, written);
  if (code || what != CL_EVENT_COMMAND_EXECUTION_STATUS) return code;
  polls++;
  if (event == failed_event && !*answer) *answer = plan.code;
  if (is_reset && !hides_resets) *answer = needs_a_wait ? SUBMITTED : OUT_OF_RESOURCES;
  return 0;
}

/* ---- Commands ---- */

#define WAITS uint32_t count, void *const *list, void **event

static int counted(int code, void **event) {
  events += !code && event;
  events_made += !code && event;
  return code;
}

static int clEnqueueMarkerWithWaitList(void *queue, WAITS) {
  const int code = fault("clEnqueueMarkerWithWaitList", 0, NULL);
  return code ? code : counted(BELOW(clEnqueueMarkerWithWaitList)(queue, count, list, event), event);
}

/* The event is never released, so that no later one has its address. */
static int fail_late(void *queue, void **event) {
  const int code = BELOW(clEnqueueMarkerWithWaitList)(queue, 0, NULL, event);
  if (!code) BELOW(clRetainEvent)(failed_event = *event);
  return counted(code, event);
}

#define ENQUEUE(name, ...)                                       \
  int is_late = 0;                                               \
  const int code = fault(#name, event != NULL, &is_late);        \
  last_queue = queue;                                            \
  if (code) return is_late ? fail_late(queue, event) : code;     \
  if (is_reset) return clEnqueueMarkerWithWaitList(queue, count, list, event); \
  return counted(BELOW(name)(queue, __VA_ARGS__, count, list, event), event)

static int clEnqueueReadBuffer(void *queue, void *a, uint32_t b, size_t c, size_t d, void *e, WAITS) {
  busy_waits += backlog > 0;
  reads++;
  ENQUEUE(clEnqueueReadBuffer, a, b, c, d, e);
}
static int clEnqueueWriteBuffer(void *queue, void *buffer, uint32_t b, size_t c, size_t d, void *e, WAITS) {
  if (buffer == hollow_buffer) return NO_MEMORY;
  ENQUEUE(clEnqueueWriteBuffer, buffer, b, c, d, e);
}
static int clEnqueueCopyBuffer(void *queue, void *a, void *b, size_t c, size_t d, size_t e, WAITS) {
  ENQUEUE(clEnqueueCopyBuffer, a, b, c, d, e);
}
static int clEnqueueFillBuffer(void *queue, void *a, void *b, size_t c, size_t d, size_t e, WAITS) {
  ENQUEUE(clEnqueueFillBuffer, a, b, c, d, e);
}

static void keep_busy(void *nanoseconds) {
  rest(*(int64_t *)nanoseconds);
  backlog -= *(int64_t *)nanoseconds;
}

/* The time passes in the queue, so the host can run ahead as it would of a slow card. */
static void delay(void *queue, int64_t nanoseconds) {
  int (*enqueue)(void *, void (*)(void *), void *, size_t, uint32_t, void *, void *, WAITS) =
      below[AT_clEnqueueNativeKernel];
  const int64_t waiting = backlog += nanoseconds;
  if (nanoseconds > longest_launch) longest_launch = nanoseconds;
  if (waiting > longest_backlog) longest_backlog = waiting;
  enqueue(queue, keep_busy, &nanoseconds, sizeof nanoseconds, 0, NULL, NULL, 0, NULL, NULL);
}

static int clEnqueueNDRangeKernel(void *queue, void *a, uint32_t b, void *c, size_t *items, void *e, WAITS) {
  const int refusal = check_launch(a, e);
  if (refusal) return refusal;
  if (item_nanoseconds) delay(queue, item_nanoseconds * (int64_t)*items);
  ENQUEUE(clEnqueueNDRangeKernel, a, b, c, items, e);
}

/* ---- What the loader calls ---- */

int clGetLayerInfo(uint32_t what, size_t bytes, uint32_t *answer, size_t *written) {
  enum { API_VERSION = 0x4240, VERSION_100 = 100 };
  if (what != API_VERSION || (answer && bytes < sizeof *answer)) return INVALID_VALUE;
  if (answer) *answer = VERSION_100;
  if (written) *written = sizeof *answer;
  return 0;
}

int clInitLayer(uint32_t count, void *const *target, uint32_t *our_count, void *const **ours) {
#define OURS(name) [AT_##name] = name
  static void *table[ENTRIES] = {
      OURS(clCreateContext), OURS(clCreateCommandQueue), OURS(clCreateCommandQueueWithProperties),
      OURS(clCreateBuffer), OURS(clReleaseMemObject), OURS(clCreateProgramWithSource),
      OURS(clCreateProgramWithBinary), OURS(clBuildProgram), OURS(clGetProgramInfo),
      OURS(clCreateKernel), OURS(clSetKernelArg), OURS(clWaitForEvents), OURS(clGetEventInfo),
      OURS(clRetainEvent), OURS(clReleaseEvent), OURS(clFlush), OURS(clEnqueueReadBuffer),
      OURS(clEnqueueWriteBuffer), OURS(clEnqueueCopyBuffer), OURS(clEnqueueFillBuffer),
      OURS(clEnqueueNDRangeKernel), OURS(clEnqueueMarkerWithWaitList),
  };
  below = target;
  pose(table);
  *our_count = count < ENTRIES ? count : ENTRIES;
  *ours = table;
  return 0;
}

int clInitLayerWithProperties(uint32_t count, void *const *target, uint32_t *our_count, void *const **ours,
                              const void *properties) {
  return clInitLayer(count, target, our_count, ours);
}

int clDeinitLayer(void) { return 0; }
