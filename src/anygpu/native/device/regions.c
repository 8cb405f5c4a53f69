/* Regions: the buffers that are held from the driver. */
#include <stdlib.h>

#include "queue.h"
#include "timeline.h"

enum {
  LARGE_PAGE = 2 << 20,
  DRIVER_ROOM = 64 << 20,   /* left free for the driver's own needs, such as spilled registers */
  TELLING_BYTES = 64 << 20, /* a smaller buffer may be cut from memory that the driver holds */
};

/* Drivers allocate at first use. Find out now, while the caller can still back off. Even a
 * blocking write may land after its call returns, so only its event says that it is over. */
static int touch(ag_device *device, void *buffer) {
  static const char zero = 0;
  void *event;
  int error = device_begin(device);
  if (error) return error;
  error = cl.clEnqueueWriteBuffer(device->queue, buffer, 0, 0, 1, &zero, 0, NULL, &event);
  if (error) return device_end(device, error);
  cl.clFlush(device->queue); /* the wait flushes too, and reports a failure */
  const int fault = device_end(device, 0);
  error = fault ? fault : event_wait(device, event);
  cl.clReleaseEvent(event);
  return error;
}

static void *new_buffer(ag_device *device, uint64_t flags, uint64_t bytes, void *host) {
  int error;
  void *buffer = cl.clCreateBuffer(device->setup.context, CL_MEM_READ_WRITE | flags, bytes, host, &error);
  if (!error && !host) error = touch(device, buffer);
  if (!error) return buffer;
  if (buffer) cl.clReleaseMemObject(buffer);
  if (!device_begin(device)) device_end(device, queue_examine(device, error));
  return NULL;
}

/* Negative if the driver does not tell. */
static int64_t free_bytes(const ag_device *device) {
  size_t kibibytes[2]; /* in all, and in one piece */
  void *asked = device->setup.tells_free_memory;
  if (!asked || cl.clGetDeviceInfo(asked, CL_DEVICE_GLOBAL_FREE_MEMORY_AMD, sizeof kibibytes, kibibytes, NULL))
    return -1;
  return (int64_t)kibibytes[0] * 1024;
}

/* When a card is full, AMD's drivers put a new buffer in the host's memory and report success.
 * So ask for room first. The answer may not count other programs, so also see that the buffer took
 * some of it, once this driver's count has been seen to follow its buffers. */
static void *buffer_on_card(ag_device *device, uint64_t bytes) {
  for (int tries = 0; tries < 2; tries++) { /* another program may free memory meanwhile */
    const int64_t before = free_bytes(device);
    if (before >= 0 && bytes + DRIVER_ROOM > (uint64_t)before) break;
    void *buffer = new_buffer(device, 0, bytes, NULL);
    if (!buffer || before < 0 || bytes < TELLING_BYTES) return buffer;
    const bool is_counted = before - free_bytes(device) >= (int64_t)bytes / 2;
    device->counts_buffers |= is_counted;
    if (is_counted || !device->counts_buffers) return buffer;
    cl.clReleaseMemObject(buffer);
  }
  return NULL;
}

static void *back(ag_device *device, region *made) {
  const uint64_t bytes = made->bytes;
  if (device->setup.memory == AG_HOST_MEMORY) {
    made->host = os_allocate_aligned(bytes, bytes < LARGE_PAGE ? 4096 : LARGE_PAGE);
    if (!made->host) return NULL;
    os_prefer_large_pages(made->host, bytes);
    return new_buffer(device, CL_MEM_USE_HOST_PTR, bytes, made->host);
  }
  const bool is_shared = device->setup.memory == AG_SHARED_MEMORY;
  const bool is_past_share = is_shared && device->on_card + bytes > device->setup.own_bytes;
  void *buffer = is_past_share ? NULL : buffer_on_card(device, bytes);
  made->is_on_card = buffer != NULL;
  /* Past its own share, an integrated GPU reads the host's memory about as fast. A card would read
   * it over the bus, tens of times slower, which is worse than an error. */
  if (buffer || !is_shared || device_fault(device)) return buffer;
  return new_buffer(device, CL_MEM_ALLOC_HOST_PTR, bytes, NULL);
}

region *region_new(ag_device *device, uint64_t bytes) {
  region *made = device_fault(device) ? NULL : calloc(1, sizeof *made);
  if (!made) return NULL;
  made->bytes = bytes;
  made->buffer = back(device, made);
  if (!made->buffer) {
    os_free_aligned(made->host);
    free(made);
    return NULL;
  }
  made->serial = ++device->regions_made;
  if (made->is_on_card) device->on_card += bytes;
  timeline_note(timeline_now(), device, AG_RESERVED, 0, bytes, NULL);
  return made;
}

/* The driver keeps a buffer while commands use it, so only after the wait is its room free again.
 * After a fault, nothing says when the driver has finished with the memory. */
void region_delete(ag_device *device, region *old) {
  if (!ag_finish(device)) {
    cl.clReleaseMemObject(old->buffer);
    os_free_aligned(old->host);
  }
  timeline_note(timeline_now(), device, AG_RELEASED, 0, old->bytes, NULL);
  if (old->is_on_card) device->on_card -= old->bytes;
  free(old);
}
