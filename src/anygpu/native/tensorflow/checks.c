/* Finding out that a check on data has failed, without waiting for each run that has one.
 *
 * Runs with checks are numbered, here and on the device. Until the record has been read, a tensor
 * that depends on such a run is suspect. If the run turns out to have failed, the tensor stays
 * spoiled for as long as it lives, so its values reach nobody, whichever thread got the error. */
#include "checks.h"

#include <stdlib.h>
#include <string.h>

enum {
  MOST_UNVERIFIED = 1024, /* runs; then the host does wait */
  SHORT_READ = 64 << 10,  /* bytes that may be read under the lock */
};
static const int64_t SPOILED = INT64_MAX;

typedef struct {
  uint64_t start, end;
  int64_t run; /* the latest that it depends on, or SPOILED */
} mark;

struct checks {
  ag_device *device;
  os_mutex *lock;         /* guards all below. It is taken before the device's */
  volatile int64_t is_busy; /* whether there are marks or unverified runs; also read without the lock */
  uint64_t record;        /* its address on the device */
  bool is_in_doubt;       /* whether the record may differ from a clean one for `launched` runs */
  int64_t launched, verified;
  plan *unverified[MOST_UNVERIFIED];
  mark *marks; /* sorted, and disjoint */
  size_t mark_count, mark_room;
  plan *failed;
  ag_failure failure;
  int64_t spoiled_from, spoiled_until; /* the runs that the latest failure spoiled */
};

/* What the latest AG_BAD_DATA on this thread was about. */
static AG_THREAD_LOCAL int last_finding;

checks *checks_new(ag_device *device) {
  checks *own = calloc(1, sizeof *own);
  if (own && (own->lock = os_mutex_new())) {
    own->device = device;
    return own;
  }
  free(own);
  return NULL;
}

static int unlock(checks *own, int error) {
  os_store(&own->is_busy, own->mark_count || own->verified < own->launched);
  os_unlock(own->lock);
  return error;
}

static int found(int finding) {
  last_finding = finding;
  return AG_BAD_DATA;
}

/* ---- Marks ---- */

/* The marks that overlap a tensor are those from `*first` to the one before the result. */
static size_t overlapping(const checks *own, ag_span tensor, size_t *first) {
  size_t low = 0, high = own->mark_count;
  while (low < high) {
    const size_t middle = low + (high - low) / 2;
    if (own->marks[middle].end <= tensor.address) low = middle + 1;
    else high = middle;
  }
  *first = low;
  while (tensor.bytes && low < own->mark_count && own->marks[low].start < tensor.address + tensor.bytes) low++;
  return low;
}

static int64_t run_behind(const checks *own, ag_span tensor) {
  int64_t run = 0;
  size_t first;
  for (size_t end = overlapping(own, tensor, &first); first < end; first++)
    if (own->marks[first].run > run) run = own->marks[first].run;
  return run;
}

/* Memory is written only after its earlier tensor has gone, so that one's mark goes whole. */
static int set_mark(checks *own, ag_span tensor, int64_t run) {
  size_t first;
  const size_t end = overlapping(own, tensor, &first), added = tensor.bytes && run > own->verified;
  if (first == end && !added) return 0;
  if (own->mark_count + added > own->mark_room) {
    const size_t room = 2 * own->mark_room + 64;
    mark *more = realloc(own->marks, room * sizeof *more);
    if (!more) return AG_OUT_OF_HOST_MEMORY;
    own->marks = more;
    own->mark_room = room;
  }
  memmove(own->marks + first + added, own->marks + end, (own->mark_count - end) * sizeof *own->marks);
  own->mark_count = own->mark_count + added - (end - first);
  if (added) own->marks[first] = (mark){tensor.address, tensor.address + tensor.bytes, run};
  return 0;
}

static void keep_marks_from(checks *own, int64_t failed_run) {
  size_t kept = 0;
  for (size_t i = 0; i < own->mark_count; i++)
    if (own->marks[i].run >= failed_run) own->marks[kept++] = (mark){own->marks[i].start, own->marks[i].end, SPOILED};
  own->mark_count = kept;
}

/* ---- The record ---- */

static int clear_record(checks *own) {
  const ag_error_record clean = {.is_clean = 1, .status = own->launched};
  if (!own->record) own->record = ag_allocate(own->device, sizeof clean);
  const int error = own->record ? ag_write(own->record, &clean, sizeof clean) : AG_OUT_OF_DEVICE_MEMORY;
  own->is_in_doubt = error != 0;
  return error;
}

/* The other download, which may be empty, shares the wait. */
static int read_record_with(checks *own, reading other) {
  if (own->verified == own->launched) return ag_read(other.target, other.address, other.bytes);
  ag_error_record record;
  const reading both[] = {other, {&record, own->record, sizeof record}};
  const int error = device_download(own->device, both, 2);
  if (error) return error;
  const int64_t run = record.status < 0 ? (-record.status >> AG_SITE_BITS) + 1 : SPOILED;
  const bool is_new = run > own->verified && run <= own->launched;
  if (is_new) {
    if (own->failed) ag_plan_release(own->failed);
    own->failed = plan_retain(own->unverified[run % MOST_UNVERIFIED]);
    own->failure.plan = own->failed->id;
    own->failure.site = -record.status & ((1 << AG_SITE_BITS) - 1);
    memcpy(own->failure.details, record.details, sizeof record.details);
    own->is_in_doubt = true;
    own->spoiled_from = run;
    own->spoiled_until = own->launched;
  }
  keep_marks_from(own, is_new ? run : SPOILED);
  while (own->verified < own->launched) ag_plan_release(own->unverified[++own->verified % MOST_UNVERIFIED]);
  return is_new ? found(AG_FOUND_LATER) : 0;
}

static int read_record(checks *own) { return read_record_with(own, (reading){NULL, 0, 0}); }

static int prepare_record(checks *own) {
  const bool is_full = own->launched - own->verified == MOST_UNVERIFIED;
  if (own->record && !own->is_in_doubt && !is_full) return 0;
  const int error = read_record(own);
  return error ? error : clear_record(own);
}

static bool is_busy(checks *own) { return own && os_load(&own->is_busy); }

static int verify_with(checks *own, ag_span tensor, reading other) {
  int error = device_fault(own->device);
  if (!error) error = ag_finish(own->device); /* without the lock, so that other threads go on */
  if (error) return error;
  os_lock(own->lock);
  error = read_record_with(own, other);
  if (!error && run_behind(own, tensor) == SPOILED) error = found(AG_FOUND_AGAIN);
  return unlock(own, error);
}

int checks_verify(checks *own, ag_span tensor) {
  return is_busy(own) ? verify_with(own, tensor, (reading){NULL, 0, 0}) : 0;
}

int checks_read(checks *own, void *target, ag_span tensor) {
  if (is_busy(own) && tensor.bytes <= SHORT_READ)
    return verify_with(own, tensor, (reading){target, tensor.address, tensor.bytes});
  const int error = ag_read(target, tensor.address, tensor.bytes);
  return error ? error : checks_verify(own, tensor);
}

int checks_note_copy(checks *own, ag_span tensor, ag_span source) {
  if (!is_busy(own) || device_fault(own->device)) return 0;
  os_lock(own->lock);
  return unlock(own, set_mark(own, tensor, run_behind(own, source)));
}

int checks_note_sum(checks *own, ag_span tensor, ag_span source) {
  if (!is_busy(own)) return 0;
  os_lock(own->lock);
  return unlock(own, set_mark(own, tensor, run_behind(own, source) == SPOILED ? SPOILED : own->launched));
}

plan *checks_failure(checks *own, ag_failure *failure) {
  os_lock(own->lock);
  plan *failed = plan_retain(own->failed);
  *failure = own->failure;
  failure->finding = last_finding;
  os_unlock(own->lock);
  return failed;
}

/* ---- Runs ---- */

/* `*run` becomes the latest one that the results depend on. */
static int enqueue(checks *own, plan *running, const int64_t **commands, const ag_operands *operands,
                   int64_t *run) {
  const int64_t use = header_of(running)->record_use;
  int error = use == AG_NO_RECORD ? 0 : prepare_record(own);
  for (int i = 0; i < operands->input_count; i++) {
    const int64_t behind = run_behind(own, operands->inputs[i]);
    if (behind > *run) *run = behind;
  }
  if (error || *run == SPOILED) return error ? error : found(AG_FOUND_AGAIN);
  if (use >= AG_CHECKS) own->unverified[++own->launched % MOST_UNVERIFIED] = plan_retain(running);
  if (use != AG_NO_RECORD && own->launched > own->verified) *run = own->launched;
  for (int i = 0; i < operands->output_count && !error; i++) error = set_mark(own, operands->outputs[i], *run);
  operands->slots[AG_RECORD_SLOT] = own->record;
  if (!error) error = replay_launches(own->device, commands, operands->slots);
  if (error && use >= AG_CHECKS) own->is_in_doubt = true; /* the device may not have counted this run */
  return error;
}

int checks_replay(checks *own, plan *running, const ag_operands *operands) {
  const int64_t use = header_of(running)->record_use, *commands = commands_of(running);
  if (use == AG_NO_RECORD && !is_busy(own)) return ag_replay(own->device, commands, operands->slots);
  int64_t run = 0;
  os_lock(own->lock);
  int error = unlock(own, enqueue(own, running, &commands, operands, &run));
  const bool is_first = use == AG_CHECKS_AND_WAITS_ONCE && !os_load(&running->has_run);
  if (error || !(*commands == AG_DOWNLOAD || use == AG_CHECKS_AND_WAITS || is_first)) return error;
  os_store(&running->has_run, 1);
  error = replay_downloads(own->device, commands, operands->slots);
  if (!error) error = ag_finish(own->device);
  if (error) return error;
  os_lock(own->lock);
  error = read_record(own);
  if (error == AG_BAD_DATA && use >= AG_CHECKS && run == own->spoiled_from) found(AG_FOUND_AT_ONCE);
  /* Another thread may have read the record first. */
  if (!error && run && run >= own->spoiled_from && run <= own->spoiled_until) error = found(AG_FOUND_AGAIN);
  return unlock(own, error);
}
