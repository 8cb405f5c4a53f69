/* Records wait here, with their OpenCL events, until Python takes them. */
#include "timeline.h"

#include <stdlib.h>
#include <string.h>

#include "queue.h"

enum {
  QUEUED = 0x1280, STARTED = 0x1282, ENDED = 0x1283, /* CL_PROFILING_COMMAND_... */
  MOST_WAITING = 1 << 20,
};

typedef struct {
  ag_record record;
  void *event;
} entry;

static int (*clGetEventProfilingInfo)(void *, uint32_t, size_t, void *, size_t *);
static os_mutex *lock;
static entry *waiting;
static size_t count, capacity;
static uint64_t lost;
static AG_THREAD_LOCAL int64_t current_op = -1;
volatile int64_t timeline_is_on;

/* TensorFlow's profiler and Python's time.time_ns() read the same clock. */
int64_t timeline_clock(void) { return os_unix_nanoseconds(); }

void timeline_set_op(int64_t id) { current_op = id; }

const char *ag_bind_timeline(ag_resolver resolve) {
  static const char name[] = "clGetEventProfilingInfo";
  clGetEventProfilingInfo = (int (*)(void *, uint32_t, size_t, void *, size_t *))resolve(name);
  return clGetEventProfilingInfo ? NULL : name;
}

void ag_timeline_switch(int on) {
  if (!lock) lock = os_mutex_new();
  os_store(&timeline_is_on, on && lock);
}

/* The events are the parent's. */
void timeline_after_fork(void) {
  lock = NULL;
  count = 0;
  timeline_is_on = 0;
}

static int make_room(void) {
  if (count < capacity) return 1;
  const size_t larger = capacity ? 2 * capacity : 1024;
  entry *moved = larger <= MOST_WAITING ? realloc(waiting, larger * sizeof *moved) : NULL;
  if (!moved) return 0;
  waiting = moved;
  capacity = larger;
  return 1;
}

void timeline_append(int64_t began, ag_device *device, int kind, int64_t label, uint64_t amount,
                     void *event) {
  static AG_THREAD_LOCAL int64_t thread;
  if (!thread) thread = os_thread_id();
  const ag_record record = {kind, (int64_t)(intptr_t)device, thread, current_op, label,
                            (int64_t)amount, began, 0, began, event ? began : timeline_clock()};
  os_lock(lock);
  if (make_room() && !(event && cl.clRetainEvent(event))) waiting[count++] = (entry){record, event};
  else lost++;
  os_unlock(lock);
}

static int read_time(void *event, uint32_t which, int64_t *time) {
  return clGetEventProfilingInfo && !clGetEventProfilingInfo(event, which, sizeof *time, time, NULL);
}

/* A command that failed, or whose driver keeps no times, stays as an instant on the host's clock. */
static ag_record completed(entry done) {
  ag_record timed = done.record;
  const int has_times = done.event && read_time(done.event, QUEUED, &timed.queued) &&
                        read_time(done.event, STARTED, &timed.start) &&
                        read_time(done.event, ENDED, &timed.end);
  if (done.event) cl.clReleaseEvent(done.event);
  return has_times && timed.queued && timed.start && timed.end >= timed.start ? timed : done.record;
}

size_t ag_timeline_take(ag_record *records, size_t most, uint64_t *dropped) {
  size_t taken = 0;
  if (!lock) return 0;
  os_lock(lock);
  for (; taken < count && taken < most && event_state(waiting[taken].event) <= 0; taken++)
    records[taken] = completed(waiting[taken]);
  count -= taken;
  if (taken) memmove(waiting, waiting + taken, count * sizeof *waiting);
  *dropped = lost;
  lost = 0;
  os_unlock(lock);
  return taken;
}
