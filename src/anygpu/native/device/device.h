/* OpenCL as the rest of the shim sees it: one in-order queue for each device.
 *
 * Functions that return an int give 0, an OpenCL error code or one of anygpu.h's. A ticket stands
 * for all that was enqueued up to some moment; 0 leaves nothing to wait for. */
#ifndef ANYGPU_DEVICE_H
#define ANYGPU_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../os.h"
/* after os.h, which defines AG_EXPORT */
#include "../anygpu.h"

/* Why the device takes no more work, or 0. NULL is a device that could not be opened. */
int device_fault(ag_device *device);
/* For a failure that leaves a tensor without its value, where nobody would be told. */
void device_lose(ag_device *device, int error);
void devices_after_fork(void);
void memory_after_fork(void);

/* Makes Python's main thread raise KeyboardInterrupt when it next runs. */
void interrupt_again(void);
/* Names TensorFlow's step, such as the call of a function, that this thread works for; 0 for none. */
void interrupts_enter_step(int64_t step);
void interrupts_commit(void);

int64_t device_ticket(ag_device *device);
bool device_is_past(ag_device *device, int64_t ticket); /* failed commands are past too */
int device_wait(ag_device *device, int64_t ticket);

/* For each device's ordinal, an address that no memory is behind. */
uint64_t phantom_address(int number);
int phantom_number(uint64_t address); /* negative for any other address */
ag_device *device_of(uint64_t address); /* NULL for such an address */

/* These only enqueue. If the source is still needed, `*ticket` moves on to say until when. */
int device_upload(uint64_t address, const void *source, uint64_t bytes, volatile int64_t *ticket);
int device_copy(uint64_t target, uint64_t source, uint64_t bytes);
int device_fill(uint64_t address, const void *pattern, size_t pattern_bytes, uint64_t bytes);

typedef struct {
  void *target;
  uint64_t address, bytes;
} reading;

/* Waits once for them all. */
int device_download(ag_device *device, const reading *wanted, int count);

/* A run of launches. Nothing else is enqueued between a `begin` that succeeds and `end`, which
 * passes on the run's error. */
int device_begin(ag_device *device);
int device_stage(ag_device *device, uint64_t address, const void *source, uint64_t bytes);
int device_launch(ag_device *device, const ag_launch *launch, const uint64_t *slots,
                  const int64_t *iterations);
int device_end(ag_device *device, int error);

/* The two halves of `ag_replay`. The first leaves the cursor at the downloads. */
int replay_launches(ag_device *device, const int64_t **cursor, const uint64_t *slots);
int replay_downloads(ag_device *device, const int64_t *cursor, const uint64_t *slots);

/* The words that follow a part of a plan. */
#define WORDS_AFTER(part) ((const int64_t *)((part) + 1))

#endif
