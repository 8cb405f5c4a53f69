/* The StreamExecutor plugin: TensorFlow's allocations, streams, events and copies on our devices.
 * TensorFlow calls these while it holds the GIL, so only opening a device enters Python.
 *
 * TensorFlow aborts if an event fails, so none does: the device remembers its fault instead, and
 * the next copy or op reports it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tensorflow.h"

typedef struct {
  size_t struct_size;
  void *ext, *opaque;
  uint64_t size, payload;
} se_memory;

typedef struct {
  size_t struct_size;
  void *ext;
  int32_t ordinal;
  offered_device *handle;
  const char *hardware_name, *vendor, *pci_bus_id;
} se_device;

typedef struct {
  size_t struct_size;
  void *ext;
  int32_t ordinal;
  se_device *device;
} se_device_request;

typedef void (*function)(void);

/* A table of callbacks, and the request to fill one. */
typedef struct {
  size_t struct_size;
  void *ext;
  function entries[];
} se_table;

typedef struct {
  size_t struct_size;
  void *ext;
  se_table *table;
} se_table_request;

typedef struct {
  size_t struct_size;
  void *ext;
  const char *name, *type;
  unsigned char unified_memory, bfc_allocator, force_memory_growth;
} se_platform;

typedef struct {
  size_t struct_size;
  void *ext;
  int32_t version[3];
  se_platform *platform;
  se_table *platform_functions;
  function destroy_platform, destroy_platform_functions;
} se_registration;

typedef struct {
  volatile int64_t ticket;
} se_event;

enum { EVENT_PENDING = 2, EVENT_COMPLETE, HOST_ALIGNMENT = 256 };

static uint64_t address_of(const se_memory *memory) { return (uint64_t)(uintptr_t)memory->opaque; }

/* For callbacks with nothing to do. The C calling convention lets it ignore their arguments. */
static void nothing(void) {}
static unsigned char unavailable(void) { return 0; }

/* ---- Memory ---- */

/* A callback has no status. For a copy to the device, TensorFlow itself says no more than "Dst
 * tensor is not initialized". */
static void tell_of_refusal(const offered_device *ours, uint64_t bytes) {
  const uint64_t used = ag_device_memory(ours->opened).tensors, limit = (uint64_t)ours->bytes;
  char cause[160];
  if (bytes > ours->largest_allocation)
    snprintf(cause, sizeof cause, "its largest allocation is %" PRIu64 " bytes", ours->largest_allocation);
  else
    snprintf(cause, sizeof cause, "other tensors hold %" PRIu64 " of its %" PRIu64 " bytes%s", used, limit,
             used + bytes > limit ? "" : ", and the driver has no more to give; other programs may hold it");
  fprintf(stderr, "anygpu: GPU:%d (%s) has no room for a tensor of %" PRIu64 " bytes: %s\n", ours->ordinal,
          ours->name, bytes, cause);
}

static void allocate(const se_device *device, uint64_t bytes, int64_t space, se_memory *memory) {
  (void)space;
  const offered_device *ours = device->handle;
  uint64_t address = ag_allocate_tensor(ours->opened, bytes, (uint64_t)ours->bytes);
  /* TensorFlow would blame memory. This way, what uses the tensor fails, with the true cause. */
  if (!address && device_fault(ours->opened)) address = phantom_address(ours->ordinal);
  if (!address && bytes) tell_of_refusal(ours, bytes);
  memory->struct_size = sizeof *memory;
  memory->opaque = (void *)(uintptr_t)address;
  memory->size = memory->opaque ? bytes : 0;
}

static void deallocate(const se_device *device, se_memory *memory) {
  (void)device;
  ag_release(address_of(memory));
}

static void *allocate_on_host(const se_device *device, uint64_t bytes) {
  (void)device;
  return os_allocate_aligned(bytes, HOST_ALIGNMENT);
}

static void deallocate_on_host(const se_device *device, void *memory) {
  (void)device;
  os_free_aligned(memory);
}

static unsigned char memory_usage(const se_device *device, int64_t *available, int64_t *total) {
  *available = *total = device->handle->bytes;
  return 1;
}

/* ---- Streams and events ---- */

static void create_stream(const se_device *device, stream **result, void *status) {
  offered_device *ours = device->handle;
  if (!ours->opened && !*ours->unopened && enter_python(NULL)) {
    do ours->opened = python.open_device(ours->ordinal);
    while (must_repeat_callback());
    leave_python(NULL);
  }
  if (ours->opened && !ours->checks) ours->checks = checks_new(ours->opened);
  *result = ours->opened && !ours->checks ? NULL : calloc(1, sizeof **result);
  if (*result) (*result)->device = ours;
  else report(status, ours, "making a stream", AG_OUT_OF_HOST_MEMORY);
}

static void destroy_stream(const se_device *device, stream *old) {
  (void)device;
  free(old);
}

static void create_event(const se_device *device, se_event **result, void *status) {
  *result = calloc(1, sizeof **result);
  if (!*result) report(status, device->handle, "making an event", AG_OUT_OF_HOST_MEMORY);
}

static void destroy_event(const se_device *device, se_event *event) {
  (void)device;
  free(event);
}

static int event_status(const se_device *device, se_event *event) {
  return device_is_past(device->handle->opened, os_load(&event->ticket)) ? EVENT_COMPLETE : EVENT_PENDING;
}

static int64_t ticket_of(stream *on) {
  return os_load(&on->only_copies) ? os_load(&on->copy) : device_ticket(on->device->opened);
}

static void record_event(const se_device *device, stream *on, se_event *event, void *status) {
  (void)device, (void)status;
  os_store(&event->ticket, ticket_of(on));
}

static void wait_for_event(const se_device *device, se_event *event, void *status) {
  report(status, device->handle, "waiting", device_wait(device->handle->opened, os_load(&event->ticket)));
}

static void synchronize(const se_device *device, void *status) {
  ag_device *opened = device->handle->opened;
  if (opened) report(status, device->handle, "waiting", ag_finish(opened));
}

static void wait_for_stream(const se_device *device, stream *on, void *status) {
  (void)on;
  synchronize(device, status);
}

static unsigned char call_host(const se_device *device, stream *on,
                               void (*callback)(void *, void *), void *argument) {
  void *status = tf.TF_NewStatus();
  report(status, device->handle, "waiting", device_wait(device->handle->opened, ticket_of(on)));
  callback(argument, status);
  tf.TF_DeleteStatus(status);
  return 1;
}

/* ---- Copies ---- */

static void download_now(const se_device *device, void *target, const se_memory *source,
                         uint64_t bytes, void *status) {
  const int error = checks_read(device->handle->checks, target, (ag_span){address_of(source), bytes});
  report(status, device->handle, "a copy to the host", error);
}

/* This waits, because TensorFlow has no way to hear that a copy failed after it began. */
static void download(const se_device *device, stream *on, void *target, const se_memory *source,
                     uint64_t bytes, void *status) {
  os_store(&on->only_copies, 1);
  download_now(device, target, source, bytes, status);
}

static void upload(const se_device *device, stream *on, se_memory *target, const void *source,
                   uint64_t bytes, void *status) {
  os_store(&on->only_copies, 1);
  ag_note_written(device->handle->ordinal, address_of(target), bytes);
  report(status, device->handle, "a copy to the device", device_upload(address_of(target), source, bytes, &on->copy));
}

static void upload_now(const se_device *device, se_memory *target, const void *source,
                       uint64_t bytes, void *status) {
  ag_note_written(device->handle->ordinal, address_of(target), bytes);
  report(status, device->handle, "a copy to the device", ag_write(address_of(target), source, bytes));
}

static offered_device *owner_of(const se_device *device, uint64_t address) {
  if (phantom_number(address) >= 0) return &offered[phantom_number(address)];
  const ag_device *owner = device_of(address);
  for (int i = 0; owner && i < offered_count; i++)
    if (owner == offered[i].opened) return &offered[i];
  return device->handle;
}

/* Whatever uses the result is behind the copy in the queue, so this need not wait. */
static void copy_now(const se_device *device, se_memory *target, const se_memory *source,
                     uint64_t bytes, void *status) {
  const ag_span to = {address_of(target), bytes}, from = {address_of(source), bytes};
  offered_device *receiver = owner_of(device, to.address), *sender = owner_of(device, from.address);
  /* A device's record holds back only its own variables, so nothing suspect may leave it. */
  int error = receiver == sender ? 0 : checks_verify(sender->checks, from);
  if (report(status, sender, "a copy", error)) return;
  error = checks_note_copy(receiver->checks, to, from);
  if (!error) error = device_copy(to.address, from.address, bytes);
  /* A copy between devices may fail at either end. */
  const bool is_receivers = !device_fault(sender->opened) && device_fault(receiver->opened);
  report(status, is_receivers ? receiver : sender, "a copy", error);
}

static void copy(const se_device *device, stream *on, se_memory *target, const se_memory *source,
                 uint64_t bytes, void *status) {
  (void)on;
  copy_now(device, target, source, bytes, status);
}

/* Not all of TensorFlow's callers look at the status. */
static void fill(const se_device *device, se_memory *target, const void *pattern, size_t pattern_bytes,
                 uint64_t bytes, void *status) {
  ag_note_written(device->handle->ordinal, address_of(target), bytes);
  int error = device_fill(address_of(target), pattern, pattern_bytes, bytes);
  device_lose(device->handle->opened, error);
  report(status, device->handle, "a fill", error);
}

static void fill_bytes(const se_device *device, stream *on, se_memory *target, uint8_t pattern,
                       uint64_t bytes, void *status) {
  (void)on;
  fill(device, target, &pattern, 1, bytes, status);
}

static void fill_words(const se_device *device, stream *on, se_memory *target, uint32_t pattern,
                       uint64_t bytes, void *status) {
  (void)on;
  fill(device, target, &pattern, 4, bytes, status);
}

static void fill_zeros(const se_device *device, stream *on, se_memory *target, uint64_t bytes,
                       void *status) {
  fill_bytes(device, on, target, 0, bytes, status);
}

/* ---- The platform ---- */

#define F(name) (function) name

static void fill_table(se_table *table, const function *entries, size_t count) {
  for (size_t i = 0; i < count; i++) table->entries[i] = entries[i];
}

static void create_executor(const se_platform *platform, se_table_request *request, void *status) {
  (void)platform, (void)status;
  static const function entries[] = {
      F(allocate), F(deallocate), F(allocate_on_host), F(deallocate_on_host),
      NULL, NULL, /* unified memory */
      F(unavailable), /* allocator statistics, which TensorFlow never asks for */
      F(memory_usage), F(create_stream), F(destroy_stream),
      nothing, nothing, /* dependencies and status of streams: one queue is always in order */
      F(create_event), F(destroy_event), F(event_status), F(record_event),
      nothing, /* a stream waits for an event */
      nothing, nothing, nothing, nothing, /* timers */
      F(download), F(upload), F(copy), F(download_now), F(upload_now), F(copy_now),
      F(wait_for_event), F(wait_for_stream), F(synchronize),
      F(fill_zeros), F(fill_bytes), F(fill_words), F(call_host),
  };
  fill_table(request->table, entries, sizeof entries / sizeof *entries);
}

static void count_devices(const se_platform *platform, int *count, void *status) {
  (void)platform, (void)status;
  *count = offered_count;
}

static void create_device(const se_platform *platform, se_device_request *request, void *status) {
  (void)platform, (void)status;
  offered_device *ours = &offered[request->ordinal];
  *request->device =
      (se_device){sizeof(se_device), NULL, ours->ordinal, ours, ours->name, ours->vendor, NULL};
}

static int32_t numa_node(const se_device *device) {
  (void)device;
  return 0;
}

/* Without a node, TensorFlow takes 0 all the same, and logs a doubt about the system's kernel. */
static void describe_device(const se_platform *platform, se_table_request *request, void *status) {
  (void)platform, (void)status;
  request->table->entries[0] = F(numa_node);
}

AG_EXPORT void SE_InitPlugin(se_registration *registration, void *status) {
  (void)status;
  static const function entries[] = {
      F(count_devices), F(create_device), nothing,
      F(describe_device), nothing,
      F(create_executor), nothing,
      nothing, nothing, /* timers */
  };
  registration->platform->name = "ANYGPU";
  registration->platform->type = "GPU";
  /* TensorFlow's own allocator would ask for regions of doubling sizes, and hide what it needs. */
  registration->platform->bfc_allocator = 0;
  fill_table(registration->platform_functions, entries, sizeof entries / sizeof *entries);
  registration->destroy_platform = registration->destroy_platform_functions = nothing;
}
