/* The profiler plugin, behind tf.profiler and a session's FULL_TRACE. Python does the work. */
#include "tensorflow.h"

typedef struct {
  size_t struct_size;
  void *ext;
  const char *device_type;
} tp_profiler;

typedef struct {
  size_t struct_size;
  void *ext;
  void (*start)(const tp_profiler *, void *);
  void (*stop)(const tp_profiler *, void *);
  void (*collect)(const tp_profiler *, uint8_t *, size_t *, void *);
} tp_functions;

typedef struct {
  size_t struct_size;
  void *ext;
  int32_t version[3];
  tp_profiler *profiler;
  tp_functions *functions;
  void (*destroy_profiler)(void *), (*destroy_functions)(void *);
} tp_registration;

static ag_profiler tracer;

void ag_set_profiler(const ag_profiler *callbacks) { tracer = *callbacks; }

static void call(void (*callback)(void *), void *status) {
  if (!callback || !enter_python(NULL)) return;
  callback(status);
  leave_python(status);
}

static void start(const tp_profiler *self, void *status) {
  (void)self;
  call(tracer.start, status);
}

static void stop(const tp_profiler *self, void *status) {
  (void)self;
  call(tracer.stop, status);
}

/* TensorFlow asks twice: without a buffer for the size, and then for the bytes. */
static void collect(const tp_profiler *self, uint8_t *buffer, size_t *bytes, void *status) {
  (void)self;
  const size_t room = buffer ? *bytes : 0;
  *bytes = 0;
  if (!tracer.collect || !enter_python(NULL)) return;
  *bytes = tracer.collect(buffer, room, status);
  leave_python(status);
}

static void keep(void *table) { (void)table; }

AG_EXPORT void TF_InitProfiler(tp_registration *registration, void *status) {
  (void)status;
  registration->profiler->device_type = "GPU";
  registration->functions->start = start;
  registration->functions->stop = stop;
  registration->functions->collect = collect;
  registration->destroy_profiler = registration->destroy_functions = keep;
}
