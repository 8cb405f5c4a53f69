/* The interpreter for a plan's commands. Their layout is in anygpu.h. */
#include <string.h>

#include "device.h"

static void *pointer(uint64_t slot) { return (void *)(uintptr_t)slot; }

static int enqueue(ag_device *device, const int64_t **cursor, const uint64_t *slots,
                   int64_t *iterations, int depth) {
  switch (**cursor) {
    case AG_LAUNCH: {
      const ag_launch *launch = (const ag_launch *)*cursor;
      *cursor = (const int64_t *)((const ag_place *)(launch + 1) + launch->buffers) + launch->sizes;
      return device_launch(device, launch, slots, iterations);
    }
    case AG_REPEAT: {
      const ag_repeat *repeat = (const ag_repeat *)*cursor;
      int error = 0;
      *cursor = WORDS_AFTER(repeat) + repeat->words;
      for (iterations[depth] = 0; !error && iterations[depth] < repeat->iterations; iterations[depth]++)
        for (const int64_t *inner = WORDS_AFTER(repeat); !error && inner < *cursor;)
          error = enqueue(device, &inner, slots, iterations, depth + 1);
      return error;
    }
    case AG_UPLOAD: {
      const ag_transfer *upload = (const ag_transfer *)*cursor;
      *cursor = WORDS_AFTER(upload);
      return device_stage(device, slots[upload->slot] + (uint64_t)upload->offset,
                          pointer(slots[upload->host_slot]), (uint64_t)upload->bytes);
    }
    case AG_MOVE: {
      const ag_move *move = (const ag_move *)*cursor;
      *cursor = WORDS_AFTER(move);
      memcpy(pointer(slots[move->slot] + (uint64_t)move->offset),
             pointer(slots[move->source_slot] + (uint64_t)move->source_offset), (size_t)move->bytes);
      return 0;
    }
    case AG_COMMIT:
      ++*cursor;
      if (ag_is_interrupted()) return AG_INTERRUPTED;
      interrupts_commit();
      return 0;
    default: {
      const ag_data *data = (const ag_data *)*cursor;
      const uint64_t address = slots[data->slot] + (uint64_t)data->offset, bytes = (uint64_t)data->bytes;
      *cursor = WORDS_AFTER(data) + (bytes + 7) / 8;
      if (data->kind == AG_LITERAL) return device_stage(device, address, WORDS_AFTER(data), bytes);
      memcpy(pointer(address), WORDS_AFTER(data), bytes);
      return 0;
    }
  }
}

int replay_launches(ag_device *device, const int64_t **cursor, const uint64_t *slots) {
  int64_t iterations[AG_DEEPEST_REPEAT];
  int error = device_begin(device);
  if (error) return error;
  while (!error && **cursor != AG_END && **cursor != AG_DOWNLOAD)
    error = enqueue(device, cursor, slots, iterations, 0);
  return device_end(device, error);
}

/* These wait without the device's lock. */
int replay_downloads(ag_device *device, const int64_t *cursor, const uint64_t *slots) {
  enum { AT_ONCE = 16 };
  const ag_transfer *next = (const ag_transfer *)cursor;
  int error = 0;
  while (!error && next->kind == AG_DOWNLOAD) {
    reading wanted[AT_ONCE];
    int count = 0;
    for (; count < AT_ONCE && next->kind == AG_DOWNLOAD; next++)
      if (next->bytes)
        wanted[count++] = (reading){pointer(slots[next->host_slot]), slots[next->slot] + (uint64_t)next->offset,
                                     (uint64_t)next->bytes};
    if (count) error = device_download(device, wanted, count);
  }
  return error;
}

int ag_replay(ag_device *device, const int64_t *commands, const uint64_t *slots) {
  const int error = replay_launches(device, &commands, slots);
  return error ? error : replay_downloads(device, commands, slots);
}
