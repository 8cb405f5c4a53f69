/* What the TensorFlow side of the shim shares: the two APIs, the devices, and the graph hook. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow.h"
#include "../device/timeline.h"

tensorflow_api tf;
ag_callbacks python;
offered_device offered[AG_MOST_DEVICES];
int offered_count;

typedef struct retired_kernel {
  struct retired_kernel *next;
  int64_t id;
} retired_kernel;

static os_mutex *python_lock;
static retired_kernel *retired;
static int calls_in_python, python_is_gone;
static AG_THREAD_LOCAL bool was_cut_short, owes_interrupt;

const char *ag_bind_tensorflow(ag_resolver resolve) {
#define RESOLVE(result, name, ...) \
  if (!(tf.name = (result(*)(__VA_ARGS__))resolve(#name))) return #name;
  TENSORFLOW_FUNCTIONS(RESOLVE)
  return NULL;
}

void ag_set_callbacks(const ag_callbacks *callbacks) {
  python = *callbacks;
  python_lock = os_mutex_new();
}

void ag_withdraw_devices(int first) {
  while (offered_count > first) offered[--offered_count] = (offered_device){0};
}

void ag_offer_device(const char *name, const char *vendor, int64_t reported, int64_t usable, uint64_t largest) {
  if (offered_count == AG_MOST_DEVICES) return;
  offered_device *device = &offered[offered_count];
  device->ordinal = offered_count++;
  snprintf(device->name, sizeof device->name, "%s", name);
  snprintf(device->vendor, sizeof device->vendor, "%s", vendor);
  device->reported = reported;
  device->bytes = device->usable = usable;
  device->largest_allocation = largest;
}

void ag_note_unopened(int ordinal, const char *reason) {
  snprintf(offered[ordinal].unopened, sizeof offered[ordinal].unopened, "%s", reason);
}

ag_device *ag_offered_device(int ordinal) { return offered[ordinal].opened; }

int64_t ag_memory_limit(int ordinal) { return offered[ordinal].bytes; }

void ag_limit_memory(int ordinal, double bytes) {
  offered_device *device = &offered[ordinal];
  device->bytes = bytes < (double)device->usable ? (int64_t)bytes : device->usable;
}

void ag_limit_memory_to_fraction(double fraction) {
  for (const offered_device *each = offered; each < offered + offered_count; each++) {
    const int64_t whole = each->reported > each->usable ? each->reported : each->usable;
    if (!each->opened) ag_limit_memory(each->ordinal, fraction * (double)whole);
  }
}

/* A thread that asks for the GIL while the interpreter shuts down never returns. */
bool enter_python(void *status) {
  os_lock(python_lock);
  bool entered = !python_is_gone;
  calls_in_python += entered;
  os_unlock(python_lock);
  if (!entered && status) tf.TF_SetStatus(status, TF_CANCELLED, "anygpu: Python is exiting");
  return entered;
}

void ag_callback_interrupted(int again) {
  was_cut_short = true;
  owes_interrupt |= again != 0;
}

bool must_repeat_callback(void) {
  const bool repeat = was_cut_short;
  was_cut_short = false;
  return repeat;
}

void leave_python(void *status) {
  os_lock(python_lock);
  calls_in_python--;
  os_unlock(python_lock);
  if (was_cut_short && status) tf.TF_SetStatus(status, TF_CANCELLED, "anygpu: Ctrl-C was pressed");
  if (owes_interrupt) interrupt_again(); /* the script must see a KeyboardInterrupt, not our status */
  was_cut_short = owes_interrupt = false;
}

/* The threads that held these locks, or were in Python, do not exist in the child. */
void ag_after_fork(void) {
  if (python_lock) python_lock = os_mutex_new();
  calls_in_python = 0;
  devices_after_fork();
  memory_after_fork();
  timeline_after_fork();
}

int ag_leave_python(void) {
  os_lock(python_lock);
  python_is_gone = 1;
  int calls = calls_in_python;
  os_unlock(python_lock);
  return calls;
}

void retire(int64_t id) {
  retired_kernel *entry = malloc(sizeof *entry);
  if (!entry) return;
  os_lock(python_lock);
  *entry = (retired_kernel){retired, id};
  retired = entry;
  os_unlock(python_lock);
}

int64_t ag_take_retired(void) {
  os_lock(python_lock);
  retired_kernel *entry = retired;
  if (entry) retired = entry->next;
  os_unlock(python_lock);
  int64_t id = entry ? entry->id : -1;
  free(entry);
  return id;
}

static int code_of(int error) {
  switch (error) {
    case AG_OUT_OF_DEVICE_MEMORY:
    case AG_OUT_OF_HOST_MEMORY: return TF_RESOURCE_EXHAUSTED;
    case AG_FORKED: return TF_FAILED_PRECONDITION;
    case AG_INTERRUPTED: return TF_CANCELLED;
    default: return TF_INTERNAL;
  }
}

static void report_failed_check(void *status, const offered_device *device) {
  ag_failure failure;
  plan *failed = checks_failure(device->checks, &failure);
  if (enter_python(status)) {
    do python.explain(&failure, status);
    while (must_repeat_callback());
    leave_python(status);
  }
  ag_plan_release(failed);
}

int report(void *status, const offered_device *device, const char *action, int error) {
  if (error == AG_BAD_DATA) report_failed_check(status, device);
  if (!error || error == AG_BAD_DATA) return error;
  const int fault = device_fault(device->opened);
  if (fault) error = fault;
  char cause[256], message[768];
  ag_explain(device->opened, error, cause, sizeof cause);
  snprintf(message, sizeof message, "anygpu: %s failed on GPU:%d (%s): %s", action, device->ordinal,
           device->name, *device->unopened ? device->unopened : cause);
  tf.TF_SetStatus(status, code_of(error), message);
  return error;
}

/* ---- Checks on data, for Python ---- */

void ag_run_plan(int ordinal, void *running, const ag_operands *operands, void *status) {
  report(status, &offered[ordinal], "a launch", checks_replay(offered[ordinal].checks, running, operands));
}

void ag_raise_failed_check(int ordinal, void *status) {
  const int error = checks_verify(offered[ordinal].checks, (ag_span){0, 0});
  if (error == AG_BAD_DATA) report_failed_check(status, &offered[ordinal]);
}

void ag_note_written(int ordinal, uint64_t address, uint64_t bytes) {
  checks_note_copy(offered[ordinal].checks, (ag_span){address, bytes}, (ag_span){0, 0});
}

static void exit_as_failed(void) {
  fflush(NULL);
  _Exit(1);
}

void ag_fail_at_exit(void) {
  int (*at_exit)(void (*)(void)) = (int (*)(void (*)(void)))os_python_symbol("Py_AtExit");
  if (at_exit) at_exit(exit_as_failed);
}

/* ---- The graph hook ---- */

enum { PASS_OFF = 1 };

typedef struct {
  size_t struct_size;
  void *ext;
  int model_pruning, implementation_selector, functions, common_subgraphs, arithmetic,
      debug_stripper, constant_folding, shapes, mixed_precision[3], pin_to_host, layout, remapping,
      loops, dependencies, auto_parallel, memory, scoped_allocators;
} grappler_passes;

typedef struct {
  size_t struct_size;
  void *ext;
  void *(*create)(void);
  void (*optimize)(void *, const tf_buffer *, const void *, tf_buffer *, void *);
  void (*destroy)(void *);
} grappler_optimizer;

typedef struct {
  size_t struct_size;
  void *ext;
  int32_t version[3];
  const char *device_type;
  grappler_passes *passes;
  grappler_optimizer *optimizer;
} grappler_registration;

static void free_graph(void *data, size_t length) {
  (void)length;
  free(data);
}

void ag_set_graph(void *result, const char *graph, size_t bytes) {
  void *copy = malloc(bytes + 1);
  if (copy) *(tf_buffer *)result = (tf_buffer){memcpy(copy, graph, bytes), bytes, free_graph};
}

static void optimize(void *self, const tf_buffer *graph, const void *item, tf_buffer *result,
                     void *status) {
  (void)self;
  if (enter_python(NULL)) {
    do python.optimize(graph->data, graph->length, item, result);
    while (must_repeat_callback() && !result->data);
    leave_python(NULL);
  }
  if (!result->data) ag_set_graph(result, graph->data, graph->length);
  if (!result->data) tf.TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "anygpu: out of host memory");
}

AG_EXPORT void TF_InitGraph(grappler_registration *registration, void *status) {
  (void)status;
  registration->device_type = "GPU";
  registration->optimizer->optimize = optimize;
  /* These passes rewrite for cuDNN's layouts and fused ops. */
  registration->passes->layout = PASS_OFF;
  registration->passes->remapping = PASS_OFF;
  /* In a saved tf_keras model, this one would swap the loop for CudnnRNN, whose results differ at
   * masked steps, and whose GRU gates are out of order if a wheel without CUDA wrote the model. */
  registration->passes->implementation_selector = PASS_OFF;
  /* This one would cut clusters apart with temporary variables and swaps. Plans manage memory. */
  registration->passes->memory = PASS_OFF;
}
