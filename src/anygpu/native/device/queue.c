/* A device's queue: how long it may grow, and whether each command really ran.
 *
 * A driver may report a failure only in the event of the command that failed, and run the later
 * ones all the same. So every event is kept until its status has been read, and no data reaches
 * the host before that. A failure found this late means that some tensor holds garbage and nobody
 * knows which, so the device counts as lost.
 *
 * Where faults are sticky, a later event tells as much. Only the commands that use the host's
 * memory then have events, and a marker is added when something has to wait for the others. */
#include "queue.h"

#include <stdlib.h>

enum {
  FIRST_WINDOW = 16,
  LONGEST_WAIT = 100000000, /* nanoseconds that a window should take at most */
  PATIENCE = 1000000000,    /* nanoseconds of polling; Intel's driver finds a hang only in a wait */
};

opencl_api cl;
static int64_t generation;

const char *ag_bind_opencl(ag_resolver resolve) {
  static bool is_bound;
  if (is_bound) return NULL; /* other devices may be calling these by now */
#define RESOLVE(result, name, ...) \
  if (!(cl.name = (result(*)(__VA_ARGS__))resolve(#name))) return #name;
  OPENCL_FUNCTIONS(RESOLVE)
  is_bound = true;
  return NULL;
}

ag_device *ag_device_open(const ag_device_setup *setup) {
  ag_device *device = calloc(1, sizeof *device);
  if (!device) return NULL;
  device->setup = *setup;
  device->queue = setup->queue;
  device->generation = generation;
  device->window = FIRST_WINDOW;
  device->polled = -1;
  device->lock = os_mutex_new();
  if (device->lock && (device->heap = heap_new())) return device;
  if (device->lock) os_mutex_delete(device->lock);
  free(device);
  return NULL;
}

uint64_t ag_device_launches(ag_device *device) { return (uint64_t)os_load(&device->launches); }

/* ---- Faults ---- */

void devices_after_fork(void) { generation++; }

int device_fault(ag_device *device) {
  if (!device) return AG_NOT_OPEN;
  if (device->generation != generation) return AG_FORKED;
  return os_load(&device->lost) ? AG_LOST : 0;
}

int ag_device_loss(ag_device *device) { return device ? (int)os_load(&device->lost) : 0; }

static void lose(ag_device *device, int error) {
  if (error && !device->lost) os_store(&device->lost, error);
}

void device_lose(ag_device *device, int error) {
  if (error && !device_begin(device)) {
    lose(device, error);
    os_unlock(device->lock);
  }
}

/* ---- Commands that are over ---- */

static command *command_of(ag_device *device, int64_t ticket) {
  return &device->commands[ticket % MOST_COMMANDS];
}

int event_state(void *event) {
  if (!event) return 0;
  int state = 0;
  int error = cl.clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL);
  return error ? error : state;
}

/* A sleep is at most a sixteenth of the wait so far, which bounds the time that it can lose. */
static void poll_for(void *event) {
  const int64_t start = os_nanoseconds();
  for (int64_t waited = 0; waited < PATIENCE && event_state(event) > 0; waited = os_nanoseconds() - start)
    if (waited > 16 * OS_SHORTEST_SLEEP) os_sleep(waited < 32000000 ? waited / 32 : 1000000);
}

/* Only a real wait makes a command's results visible, so one follows the polling. */
int event_wait(const ag_device *device, void *event) {
  if (device->setup.spins) poll_for(event);
  int error = cl.clWaitForEvents(1, &event), state = error ? event_state(event) : 0;
  return state > 0 ? error : state; /* the event knows the cause better than the wait does */
}

static void flush(ag_device *device) {
  lose(device, cl.clFlush(device->queue));
  device->flushed = device->issued;
}

/* Polling alone might never see a command end that the driver is holding back. */
static void flush_until(ag_device *device, int64_t ticket) {
  if (device->flushed < ticket && device->retired < ticket) flush(device);
}

/* The first command from this one on that has an event. If none has, the newest gets a marker's,
 * and is still without one only if the device is lost. */
static int64_t with_event(ag_device *device, int64_t ticket) {
  while (ticket < device->issued && !command_of(device, ticket)->event) ticket++;
  command *found = command_of(device, ticket);
  if (!found->event) {
    void *marker;
    const int error = cl.clEnqueueMarkerWithWaitList(device->queue, 0, NULL, &marker);
    if (!error) found->event = marker;
    if (error) lose(device, error);
    else flush(device);
  }
  return ticket;
}

static void retire_until(ag_device *device, int64_t ticket, bool waits) {
  while (device->retired < ticket) {
    const int64_t next = with_event(device, device->retired + 1);
    command *oldest = command_of(device, next);
    int state = event_state(oldest->event);
    if (state > 0 && !waits) return;
    if (state > 0) state = event_wait(device, oldest->event);
    lose(device, state);
    if (oldest->event) cl.clReleaseEvent(oldest->event);
    if (!state) free(oldest->staged); /* a driver in trouble may yet read it */
    os_store(&device->retired, next);
  }
}

/* One wait for the last command wakes this thread once, not once for each. */
static int catch_up(ag_device *device, int64_t ticket) {
  if (device->retired < ticket) {
    const int64_t last = with_event(device, ticket);
    void *event = command_of(device, last)->event;
    if (event_state(event) > 0) {
      flush_until(device, last);
      if (!device->lost) event_wait(device, event);
    }
    retire_until(device, ticket, true);
  }
  return device_fault(device);
}

int queue_drain(ag_device *device) { return catch_up(device, device->issued); }

bool queue_is_idle(ag_device *device) {
  retire_until(device, device->issued, false);
  return device->retired == device->issued && !device->lost;
}

int64_t device_ticket(ag_device *device) { return device ? os_load(&device->issued) : 0; }

static bool is_known_past(ag_device *device, int64_t ticket) {
  return !device || device->generation != generation || os_load(&device->retired) >= ticket;
}

static bool has_stalled(ag_device *device) {
  const int64_t now = os_nanoseconds();
  if (device->polled != device->retired) device->polled = device->retired, device->polled_since = now;
  return now - device->polled_since > PATIENCE;
}

bool device_is_past(ag_device *device, int64_t ticket) {
  if (is_known_past(device, ticket)) return true;
  os_lock(device->lock);
  flush_until(device, device->issued);
  retire_until(device, ticket, device->lost != 0);
  const bool must_wait = device->retired < ticket && has_stalled(device);
  os_unlock(device->lock);
  if (must_wait) device_wait(device, ticket);
  return is_known_past(device, ticket);
}

/* Other threads may enqueue meanwhile. */
int device_wait(ag_device *device, int64_t ticket) {
  if (is_known_past(device, ticket)) return device_fault(device);
  os_lock(device->lock);
  flush_until(device, device->issued);
  void *event = device->retired < ticket ? command_of(device, with_event(device, ticket))->event : NULL;
  if (event && !cl.clRetainEvent(event)) {
    os_unlock(device->lock);
    event_wait(device, event);
    cl.clReleaseEvent(event);
    os_lock(device->lock);
  }
  int error = catch_up(device, ticket);
  os_unlock(device->lock);
  return error;
}

int ag_finish(ag_device *device) { return device_wait(device, device_ticket(device)); }

int ag_device_use_queue(ag_device *device, void *queue) {
  int error = device_begin(device);
  if (error) return error;
  error = queue_drain(device);
  if (!error) device->queue = queue;
  return device_end(device, error);
}

/* ---- New commands ---- */

int device_begin(ag_device *device) {
  int fault = device_fault(device);
  if (!fault) os_lock(device->lock);
  return fault;
}

static void append(ag_device *device, command added) {
  *command_of(device, device->issued + 1) = added;
  os_store(&device->issued, device->issued + 1);
  if (added.staged) device->last_staged = device->issued;
}

/* Drivers give the same codes for a command that is too large and for a card that was reset. */
int queue_examine(ag_device *device, int error) {
  if (!queue_drain(device)) {
    command marker = {NULL, NULL};
    if (cl.clEnqueueMarkerWithWaitList(device->queue, 0, NULL, &marker.event)) lose(device, error);
    else append(device, marker);
  }
  return queue_drain(device) ? AG_LOST : error;
}

/* Ticks are estimates, so the window follows how long the device really takes over one. */
static int start_window(ag_device *device) {
  const int64_t start = os_nanoseconds();
  with_event(device, device->issued); /* the next milestone */
  flush_until(device, device->issued);
  const int error = catch_up(device, device->milestone);
  const int64_t waited = os_nanoseconds() - start;
  if (waited > LONGEST_WAIT) device->window = device->window * LONGEST_WAIT / waited + 1;
  else if (waited < LONGEST_WAIT / 4) device->window *= 2;
  if (device->window > WIDEST_WINDOW) device->window = WIDEST_WINDOW;
  device->milestone = device->issued;
  device->ticks = 0;
  return error;
}

int queue_add(ag_device *device, command added, int64_t ticks) {
  append(device, added);
  device->ticks += 1 + ticks;
  return device->ticks < device->window ? device_fault(device) : start_window(device);
}

int queue_leave(ag_device *device, int error) {
  os_unlock(device->lock);
  return device_fault(device) ? AG_LOST : error;
}

int device_end(ag_device *device, int error) {
  flush_until(device, device->issued);
  retire_until(device, device->last_staged, false);
  return queue_leave(device, error);
}
