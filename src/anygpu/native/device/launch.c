/* Launching a kernel. On a GPU, long work is cut into pieces by how fast that kernel has run.
 *
 * A launch with more effort than its kernel has been seen to manage in a slice runs piece by piece,
 * and each piece is timed. That stalls the queue, but only the first time that a kernel gets so
 * much work, or when the pieces are long enough for the stall not to count. A loop is cut between its
 * iterations first, and between work-groups only where one iteration is too long. */
#include "queue.h"
#include "timeline.h"

enum {
  SLICE = 200000000,      /* nanoseconds; a tenth of the time after which Windows resets a GPU */
  SAFE_EFFORT = 1 << 22,  /* for a compute unit in one slice, however slow the device and kernel */
  MODEST_TICK = 1 << 18,  /* the effort in a tick that is assumed of a kernel not yet timed */
  MOST_GROWTH = 16,       /* a short piece says little about a far longer one */
};

static ag_kernel *kernel_of(const ag_launch *launch) { return (ag_kernel *)(intptr_t)launch->kernel; }

static int set_argument(ag_kernel *kernel, uint32_t number, int64_t identity, const void *value,
                        size_t bytes) {
  int64_t *last = (int64_t *)(kernel + 1) + number;
  if (*last == identity) return 0;
  int error = cl.clSetKernelArg((void *)(intptr_t)kernel->handle, number, bytes, value);
  *last = error ? INT64_MIN : identity;
  return error;
}

static int set_arguments(ag_device *device, ag_kernel *kernel, const ag_launch *launch,
                         const uint64_t *slots, const int64_t *iterations) {
  const ag_place *buffer = (const ag_place *)(launch + 1);
  const int64_t *word = (const int64_t *)(buffer + launch->buffers);
  uint32_t argument = 0;
  int error = 0;
  for (int64_t i = 0; i < launch->buffers && !error; i++, buffer++) {
    const place at = place_of(device, slots[buffer->slot] + (uint64_t)buffer->offset);
    const int64_t offset = (int64_t)at.offset;
    if (!at.region) return AG_INVALID_ADDRESS;
    error = set_argument(kernel, argument++, at.region->serial, &at.region->buffer, sizeof at.region->buffer);
    if (!error) error = set_argument(kernel, argument++, offset, &offset, sizeof offset);
  }
  for (int64_t i = 0; i < launch->sizes && !error; i++) {
    const int is_iteration = word[i] > INT64_MIN && word[i] <= INT64_MIN + AG_DEEPEST_REPEAT;
    const int64_t size = is_iteration ? iterations[word[i] - (INT64_MIN + 1)] : word[i];
    error = set_argument(kernel, argument++, size, &size, sizeof size);
  }
  return error;
}

static int enqueue(ag_device *device, const ag_launch *launch, size_t first, size_t items, int64_t ticks) {
  void *handle = (void *)(intptr_t)kernel_of(launch)->handle;
  const size_t group = (size_t)launch->group;
  /* Waking a CPU runtime's threads costs more than one work-item gains from them. */
  void *direct_queue = device->setup.direct_queue;
  const bool is_direct = direct_queue && items == 1 && !first && queue_is_idle(device);
  const int64_t began = timeline_now();
  command added = {NULL, NULL};
  int error = cl.clEnqueueNDRangeKernel(is_direct ? direct_queue : device->queue, handle, 1,
                                        first ? &first : NULL, &items, &group, 0, NULL,
                                        is_direct ? NULL : event_if_needed(device, &added, began));
  if (error) return queue_examine(device, error);
  os_store(&device->launches, device->launches + 1);
  timeline_note(began, device, AG_KERNEL, launch->label, items, added.event);
  return is_direct ? device_fault(device) : queue_add(device, added, ticks);
}

static int64_t slice_effort(const ag_kernel *kernel) {
  return kernel->slice_effort ? kernel->slice_effort : SAFE_EFFORT;
}

static int64_t whole(double effort) { return effort < 1 ? 1 : effort < 4e18 ? (int64_t)effort : (int64_t)4e18; }

/* A piece that leaves compute units idle looks slow, so only one that overran lowers the figures. */
static void learn(ag_kernel *kernel, double effort, int64_t nanoseconds) {
  const double speed = effort / (double)(nanoseconds + 1), most = effort * MOST_GROWTH;
  const int64_t in_slice = whole(speed * SLICE < most ? speed * SLICE : most), in_tick = whole(speed * TICK);
  if (nanoseconds > SLICE || in_slice > slice_effort(kernel)) kernel->slice_effort = in_slice;
  if (nanoseconds > SLICE || in_tick > kernel->tick_effort) kernel->tick_effort = in_tick;
}

static int enqueue_in_pieces(ag_device *device, ag_kernel *kernel, const ag_launch *launch, double effort) {
  const int64_t items = launch->items, fewest = launch->fewest;
  const double each = effort / (double)items;
  int error = queue_drain(device);
  for (int64_t first = 0, length; !error && first < items; first += length) {
    if (ag_is_interrupted()) return AG_INTERRUPTED;
    const double fitting = (double)slice_effort(kernel) / each;
    length = fitting < (double)(items - first) ? whole(fitting / (double)fewest) * fewest : items;
    if (length > items - first) length = items - first;
    const int64_t start = os_nanoseconds();
    error = enqueue(device, launch, (size_t)first, (size_t)length, 0);
    if (!error) error = queue_drain(device);
    if (!error) learn(kernel, each * (double)length, os_nanoseconds() - start);
  }
  return error;
}

static int enqueue_by_iterations(ag_device *device, ag_kernel *kernel, const ag_launch *launch) {
  const uint32_t argument = (uint32_t)(2 * launch->buffers + launch->sizes - 2);
  const double each = (double)launch->effort / (double)launch->iterations;
  int error = 0;
  for (int64_t before = 0, after = launch->iterations; !error && after; before = launch->iterations - after) {
    const int64_t fitting = whole((double)slice_effort(kernel) / each);
    const int64_t most = fitting < launch->longest ? fitting : launch->longest;
    const int64_t length = most < after ? most : after;
    after -= length;
    error = set_argument(kernel, argument, before, &before, sizeof before);
    if (!error) error = set_argument(kernel, argument + 1, after, &after, sizeof after);
    if (error) return queue_examine(device, error);
    error = enqueue_in_pieces(device, kernel, launch, each * (double)length);
  }
  return error;
}

int device_launch(ag_device *device, const ag_launch *launch, const uint64_t *slots,
                  const int64_t *iterations) {
  ag_kernel *kernel = kernel_of(launch);
  if (ag_is_interrupted()) return AG_INTERRUPTED;
  int error = set_arguments(device, kernel, launch, slots, iterations);
  if (error) return queue_examine(device, error);
  if (launch->fewest && (launch->effort > slice_effort(kernel) || launch->iterations > launch->longest))
    return launch->iterations ? enqueue_by_iterations(device, kernel, launch)
                              : enqueue_in_pieces(device, kernel, launch, (double)launch->effort);
  const int64_t ticks = launch->effort / (kernel->tick_effort ? kernel->tick_effort : MODEST_TICK);
  return enqueue(device, launch, 0, (size_t)launch->items, ticks);
}
