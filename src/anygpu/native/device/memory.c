/* Copies to, from and within a device's memory. */
#include <stdlib.h>
#include <string.h>

#include "queue.h"
#include "timeline.h"

enum {
  STAGED_BYTES = 256 << 10, /* smaller uploads are copied, so that their source is free at once */
  BUS_BYTES = 1 << 20,      /* what a tick moves between host and device, */
  MEMORY_BYTES = 8 << 20,   /* and within a device */
};

/* Follows each call that enqueues a copy or a fill, whether it failed or not. */
static int enqueued(ag_device *device, int error, command added, int64_t began, int kind, uint64_t bytes) {
  if (error) {
    free(added.staged);
    return queue_examine(device, error);
  }
  timeline_note(began, device, kind, 0, bytes, added.event);
  const bool crosses_bus = kind == AG_TO_DEVICE || kind == AG_TO_HOST;
  return queue_add(device, added, (int64_t)(bytes / (crosses_bus ? BUS_BYTES : MEMORY_BYTES)));
}

/* `device` is what `device_of` gave. */
static int begin_on(ag_device *device) { return device ? device_begin(device) : AG_INVALID_ADDRESS; }

/* The memory itself, if it is the host's and no command is using it. A CPU runtime works in the
 * memory that it was given, and a copy there saves waking its threads twice. The start-up
 * self-test goes this way, so a runtime that kept a copy of its own would not be offered. */
static char *idle_memory(ag_device *device, place at) {
  if (!at.region->host || !queue_is_idle(device)) return NULL;
  return (char *)at.region->host + at.offset;
}

/* After an error the caller frees its memory, so the driver must have finished with it. */
static int end_on_host_memory(ag_device *device, int error) {
  error = device_end(device, error);
  if (error) ag_finish(device);
  return error;
}

/* ---- Uploads ---- */

static int write_buffer(ag_device *device, place to, const void *source, uint64_t bytes, void *staged) {
  command write = {NULL, staged};
  const int64_t began = timeline_now();
  int error = cl.clEnqueueWriteBuffer(device->queue, to.region->buffer, 0, to.offset, bytes, source, 0,
                                      NULL, &write.event);
  return enqueued(device, error, write, began, AG_TO_DEVICE, bytes);
}

int device_stage(ag_device *device, uint64_t address, const void *source, uint64_t bytes) {
  const place to = place_of(device, address);
  if (!to.region) return AG_INVALID_ADDRESS;
  if (!bytes) return 0;
  char *memory = idle_memory(device, to);
  if (memory) {
    const int64_t began = timeline_now();
    memcpy(memory, source, bytes);
    timeline_note(began, device, AG_TO_DEVICE, 0, bytes, NULL);
    return 0;
  }
  void *copy = malloc(bytes);
  if (!copy) return AG_OUT_OF_HOST_MEMORY;
  return write_buffer(device, to, memcpy(copy, source, bytes), bytes, copy);
}

int device_upload(uint64_t address, const void *source, uint64_t bytes, volatile int64_t *ticket) {
  if (!bytes) return 0;
  ag_device *device = device_of(address);
  int error = begin_on(device);
  if (error) return error;
  const place to = place_of(device, address);
  if (bytes <= STAGED_BYTES || idle_memory(device, to)) {
    error = device_stage(device, address, source, bytes);
    /* A flush costs a GPU's driver more than such a copy, which can go with the launch that needs it. */
    return to.region->host ? device_end(device, error) : queue_leave(device, error);
  }
  error = write_buffer(device, to, source, bytes, NULL);
  os_store(ticket, device->issued);
  return end_on_host_memory(device, error);
}

int ag_write(uint64_t address, const void *source, uint64_t bytes) {
  int64_t ticket = 0;
  int error = device_upload(address, source, bytes, &ticket);
  return error || !ticket ? error : device_wait(device_of(address), ticket);
}

/* ---- Downloads ----
 *
 * After a reset, AMD's Windows driver marks commands as complete that never ran. So the downloads
 * from a GPU end in a receipt: the device then writes a new stamp into a buffer of two words, beside
 * the stamp before it, and both are read back. The new one shows that the queue still runs, and the
 * old one that the memory has been kept. */

typedef struct {
  uint64_t number, words[2];
} receipt;

/* Unlike a small count, this is in no memory by chance. */
static uint64_t stamp(uint64_t number) { return number * 0x9E3779B97F4A7C15u; }

static int ask_for_receipt(ag_device *device, receipt *wanted) {
  void *buffer = device->setup.stamps;
  const uint64_t number = device->receipts + 1, word = stamp(number);
  command fill = {NULL, NULL}, read = {NULL, NULL};
  int error = cl.clEnqueueFillBuffer(device->queue, buffer, &word, sizeof word, number % 2 * sizeof word,
                                     sizeof word, 0, NULL, event_if_needed(device, &fill, 0));
  if (error) return queue_examine(device, error);
  wanted->number = device->receipts = number;
  if ((error = queue_add(device, fill, 0))) return error;
  error = cl.clEnqueueReadBuffer(device->queue, buffer, 0, 0, sizeof wanted->words, wanted->words, 0, NULL,
                                 &read.event);
  return error ? queue_examine(device, error) : queue_add(device, read, 0);
}

static int check_receipt(ag_device *device, const receipt *got) {
  const uint64_t number = got->number;
  if (got->words[number % 2] == stamp(number) && (number == 1 || got->words[(number - 1) % 2] == stamp(number - 1)))
    return 0;
  device_lose(device, AG_RESET);
  return AG_LOST;
}

/* Sets `*is_enqueued` unless the bytes could be copied at once. */
static int start_download(ag_device *device, const reading *wanted, bool *is_enqueued) {
  if (!wanted->bytes) return 0;
  const place from = place_of(device, wanted->address);
  if (!from.region) return AG_INVALID_ADDRESS;
  char *memory = idle_memory(device, from);
  const int64_t began = timeline_now();
  if (memory) {
    memcpy(wanted->target, memory, wanted->bytes);
    timeline_note(began, device, AG_TO_HOST, 0, wanted->bytes, NULL);
    return 0;
  }
  command read = {NULL, NULL};
  *is_enqueued = true;
  const int error = cl.clEnqueueReadBuffer(device->queue, from.region->buffer, 0, from.offset, wanted->bytes,
                                           wanted->target, 0, NULL, &read.event);
  return enqueued(device, error, read, began, AG_TO_HOST, wanted->bytes);
}

int device_download(ag_device *device, const reading *wanted, int count) {
  /* NVIDIA's driver would spin inside the read, even one that is not meant to block. A CPU device
   * that is idle needs no command. */
  if (device && (device->setup.spins || device->setup.memory == AG_HOST_MEMORY)) ag_finish(device);
  int error = begin_on(device);
  if (error) return error;
  bool is_enqueued = false;
  for (int i = 0; i < count && !error; i++) error = start_download(device, &wanted[i], &is_enqueued);
  if (!is_enqueued) return device_end(device, error);
  receipt proof = {0, {0, 0}};
  if (!error && device->setup.stamps) error = ask_for_receipt(device, &proof);
  const int64_t ticket = device->issued;
  error = end_on_host_memory(device, error);
  if (!error) error = device_wait(device, ticket);
  return error || !proof.number ? error : check_receipt(device, &proof);
}

int ag_read(void *target, uint64_t address, uint64_t bytes) {
  return bytes ? device_download(device_of(address), &(reading){target, address, bytes}, 1) : 0;
}

/* ---- Within devices ---- */

static int copy_through_host(uint64_t target, uint64_t source, uint64_t bytes) {
  void *memory = malloc(bytes);
  int error = memory ? ag_read(memory, source, bytes) : AG_OUT_OF_HOST_MEMORY;
  if (!error) error = ag_write(target, memory, bytes);
  free(memory);
  return error;
}

int copy_within(ag_device *device, place to, place from, uint64_t bytes) {
  command copy = {NULL, NULL};
  const int64_t began = timeline_now();
  int error = cl.clEnqueueCopyBuffer(device->queue, from.region->buffer, to.region->buffer, from.offset,
                                     to.offset, bytes, 0, NULL, event_if_needed(device, &copy, began));
  return enqueued(device, error, copy, began, AG_WITHIN_DEVICE, bytes);
}

int device_copy(uint64_t target, uint64_t source, uint64_t bytes) {
  ag_device *device = device_of(target), *other = device_of(source);
  if (!bytes) return 0;
  if (!device || !other) return AG_INVALID_ADDRESS;
  if (target == source) return 0;
  if (device != other) return copy_through_host(target, source, bytes);
  int error = device_begin(device);
  if (error) return error;
  return device_end(device, copy_within(device, place_of(device, target), place_of(device, source), bytes));
}

int device_fill(uint64_t address, const void *pattern, size_t pattern_bytes, uint64_t bytes) {
  if (!bytes) return 0;
  ag_device *device = device_of(address);
  int error = begin_on(device);
  if (error) return error;
  const place to = place_of(device, address);
  command fill = {NULL, NULL};
  const int64_t began = timeline_now();
  error = cl.clEnqueueFillBuffer(device->queue, to.region->buffer, pattern, pattern_bytes, to.offset, bytes, 0,
                                 NULL, event_if_needed(device, &fill, began));
  return device_end(device, enqueued(device, error, fill, began, AG_FILL, bytes));
}
