/* The host's side of a device's error record; ir/checks.py has the device's.
 *
 * Functions that return an int give AG_BAD_DATA for a failed check, or else what device.h says. */
#ifndef ANYGPU_CHECKS_H
#define ANYGPU_CHECKS_H

#include "plans.h"

typedef struct checks checks;

checks *checks_new(ag_device *device);

int checks_replay(checks *own, plan *running, const ag_operands *operands);

/* Reads the record if it may have changed, which waits for the device. A failure that it holds is
 * reported once, and the record is cleared. `tensor` fails whenever it comes from a failed run. */
int checks_verify(checks *own, ag_span tensor);
/* Downloads the tensor, and verifies it. */
int checks_read(checks *own, void *target, ag_span tensor);

/* The tensor was written by other means than a plan: from this source, or if that is empty, anew. */
int checks_note_copy(checks *own, ag_span tensor, ag_span source);
/* The tensor was copied from the source, and then updated like a variable. */
int checks_note_sum(checks *own, ag_span tensor, ag_span source);

/* The latest failure. Returns its plan, which the caller releases. */
plan *checks_failure(checks *own, ag_failure *failure);

#endif
