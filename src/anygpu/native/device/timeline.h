/* What the devices do and when, for reports and traces. It costs one test while nothing records. */
#ifndef ANYGPU_TIMELINE_H
#define ANYGPU_TIMELINE_H

#include "device.h"

extern volatile int64_t timeline_is_on;

int64_t timeline_clock(void);
void timeline_after_fork(void);
void timeline_append(int64_t began, ag_device *device, int kind, int64_t label, uint64_t amount,
                     void *event);
/* This thread's records belong to this TensorFlow kernel from here on; -1 is none. */
void timeline_set_op(int64_t id);

/* Call this just before a command is enqueued. It answers 0 while nothing records. */
static inline int64_t timeline_now(void) { return os_load(&timeline_is_on) ? timeline_clock() : 0; }

/* Call this afterwards. `event` stays the caller's; NULL means that the work is already done. */
static inline void timeline_note(int64_t began, ag_device *device, int kind, int64_t label,
                                 uint64_t amount, void *event) {
  if (began) timeline_append(began, device, kind, label, amount, event);
}

#endif
