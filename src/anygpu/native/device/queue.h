/* The inside of a device, for the files that hold its queue and its memory. */
#ifndef ANYGPU_QUEUE_H
#define ANYGPU_QUEUE_H

#include "device.h"
#include "opencl.h"

enum {
  TICK = 250000,        /* nanoseconds; the unit in which the queue's length is estimated */
  WIDEST_WINDOW = 512,  /* ticks; the host runs at most two windows ahead of the device */
  MOST_COMMANDS = 2048, /* more than two windows hold, since a command is a tick or more */
};

typedef struct {
  void *event;  /* NULL if a later command's stands for it */
  void *staged; /* host memory to free when the command is over */
} command;

typedef struct heap heap;
typedef struct block block;

struct ag_device {
  ag_device_setup setup;
  heap *heap;
  /* The heap's lock guards these three. */
  int64_t regions_made;
  uint64_t on_card;    /* the bytes of the regions in the device's own memory */
  bool counts_buffers; /* whether the driver's free memory has been seen to fall by a new one */
  int64_t generation; /* of the process that opened it; each fork starts a new one */
  os_mutex *lock;     /* guards all below, the queue, and the words of the device's kernels */
  void *queue;
  /* These are also read without the lock, by os_load. */
  volatile int64_t issued, retired, launches;
  volatile int64_t lost; /* the error that ended the device's life */
  int64_t flushed;       /* the ticket up to which the driver has been told to start */
  int64_t milestone;     /* the ticket at which the window before this one ended */
  int64_t window, ticks; /* this window's length, and how much of it is used */
  int64_t last_staged;   /* the ticket of the newest command that holds host memory */
  int64_t polled, polled_since; /* what had retired when polls began to find no progress, and when */
  uint64_t receipts;            /* the downloads that have had one */
  command commands[MOST_COMMANDS];
};

typedef struct region {
  void *buffer;
  int64_t serial; /* unlike the buffer's handle, this is never used again on its device */
  void *host;     /* what backs the buffer, if the device is this CPU */
  uint64_t bytes;
  bool is_on_card;
  /* The allocator's. */
  int pool;
  uint64_t used;
  block *first;
  struct region *next;
} region;

typedef struct {
  region *region;
  size_t offset;
} place;

heap *heap_new(void);
/* These need the heap's lock, and take the device's. NULL means that there is no room. */
region *region_new(ag_device *device, uint64_t bytes);
void region_delete(ag_device *device, region *old);

/* 0 when complete or NULL, above while pending, below after an error. */
int event_state(void *event);
/* For an event whose queue has been flushed. Returns an error or 0. */
int event_wait(const ag_device *device, void *event);

/* The rest need the device's lock. */

/* Where the memory is, until the lock is released. Without a region, it is not this device's. */
place place_of(ag_device *device, uint64_t address);
int copy_within(ag_device *device, place to, place from, uint64_t bytes);

/* The last argument for a command that uses no host memory. `began` is the timeline's. */
static inline void **event_if_needed(const ag_device *device, command *added, int64_t began) {
  return began || !device->setup.has_sticky_faults ? &added->event : NULL;
}
/* Takes over a new command's event and staged memory, and waits if the queue has grown too long. */
int queue_add(ag_device *device, command added, int64_t ticks);
/* Follows a call that failed. Returns its error, or AG_LOST if the device no longer answers. */
int queue_examine(ag_device *device, int error);
/* Like `device_end`, but the commands may start only with later ones, or when something waits. */
int queue_leave(ag_device *device, int error);
int queue_drain(ag_device *device);
bool queue_is_idle(ag_device *device);

#endif
