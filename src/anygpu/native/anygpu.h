/* What Python calls, and what calls Python. cffi parses this file, less the AG_EXPORTs,
 * so it has no directives. */

/* ---- Devices. An address names an allocation and an offset; it cannot be dereferenced. ---- */

typedef struct ag_device ag_device;
typedef void *(*ag_resolver)(const char *symbol);

/* Each returns the name of a symbol that is missing, or NULL. */
AG_EXPORT const char *ag_bind_opencl(ag_resolver resolve);
AG_EXPORT const char *ag_bind_tensorflow(ag_resolver resolve);

enum { AG_OWN_MEMORY, AG_HOST_MEMORY /* a CPU's */, AG_SHARED_MEMORY /* an integrated GPU's */ };

typedef struct {
  void *context, *queue;
  void *direct_queue;      /* runs a command on the thread that enqueues it; or NULL */
  void *stamps;            /* a buffer of two words, for proving that downloads ran; or NULL */
  void *tells_free_memory; /* the cl_device_id, if it answers AMD's query; or NULL */
  uint64_t largest_allocation, usable_bytes;
  uint64_t own_bytes;    /* of an integrated GPU's, how many may be in its own share */
  int memory;            /* its kind */
  int spins;             /* whether a wait in the driver keeps a core busy */
  int has_sticky_faults; /* whether a command that fails late makes all later ones fail */
} ag_device_setup;

AG_EXPORT ag_device *ag_device_open(const ag_device_setup *setup);
/* Waits for the device, which then goes on with this queue. Returns an error or 0. */
AG_EXPORT int ag_device_use_queue(ag_device *device, void *queue);
AG_EXPORT uint64_t ag_device_launches(ag_device *device);

/* These give 0 if there is no room. The first makes a buffer of its own, which the driver gets back
 * when it is released. The second uses shared ones, of at most `limit` bytes in all. */
AG_EXPORT uint64_t ag_allocate(ag_device *device, uint64_t bytes);
AG_EXPORT uint64_t ag_allocate_tensor(ag_device *device, uint64_t bytes, uint64_t limit);
AG_EXPORT void ag_release(uint64_t address);

typedef struct {
  uint64_t tensors, peak; /* their bytes now, and the most since the peak was reset */
  uint64_t reserved;      /* all that is held from the driver now */
} ag_memory_use;

AG_EXPORT ag_memory_use ag_device_memory(ag_device *device);
AG_EXPORT void ag_reset_peak(ag_device *device);
AG_EXPORT uint64_t ag_host_memory(void); /* its size in bytes, or 0 if that is not known */

/* An error is one of OpenCL's codes, which the first three are, or one of the others. */
enum {
  AG_OUT_OF_DEVICE_MEMORY = -4,
  AG_OUT_OF_HOST_MEMORY = -6,
  AG_INVALID_ADDRESS = -38,
  AG_LOST = 1,
  AG_FORKED,
  AG_NOT_OPEN,
  AG_RESET, /* only as the error with which a device was lost */
  AG_INTERRUPTED,
  AG_BAD_DATA /* a check on data has failed */
};

/* Sentences that give the cause and say what to do. */
AG_EXPORT void ag_explain(ag_device *device, int error, char *text, size_t bytes);
AG_EXPORT int ag_device_loss(ag_device *device); /* the error with which it was lost, or 0 */
/* For a child process, before anything else. From here on, the open devices refuse all work. */
AG_EXPORT void ag_after_fork(void);

/* Puts a handler of SIGINT in front of Python's, until the next call of `signal.signal`. */
AG_EXPORT void ag_watch_interrupts(void);
/* Whether Ctrl-C has been waiting for the main thread for so long that work should be given up. */
AG_EXPORT int ag_is_interrupted(void);

/* Whether this thread runs a part of a step that has begun to update variables, and must finish. */
AG_EXPORT int ag_is_committed(void);

/* These wait for the device, and return an error or 0. */
AG_EXPORT int ag_write(uint64_t address, const void *source, uint64_t bytes);
AG_EXPORT int ag_read(void *target, uint64_t address, uint64_t bytes);
AG_EXPORT int ag_finish(ag_device *device);

/* ---- Plans: arrays of 64-bit words. These structs are their layout, for Python too. ---- */

/* A plan starts with this. Then come how far it moves each generator, the bytes of each scratch
 * block, an ag_output for each output, and the commands. */
typedef struct {
  int64_t generators, blocks, record_use;
  int64_t host_outputs; /* so many, from the first, are in the host's memory */
  int64_t lease;    /* after so many calls Python is asked again; 0 is never */
  int64_t commands; /* the word at which they start */
} ag_plan_header;

typedef struct {
  int64_t bytes, rank; /* the dimensions follow */
} ag_output;

/* Each command starts with its kind, and names memory by slot and offset. */
enum {
  AG_END,
  AG_LAUNCH,   /* ag_launch */
  AG_UPLOAD,   /* ag_transfer */
  AG_DOWNLOAD, /* ag_transfer; these come last, and wait */
  AG_LITERAL,  /* ag_data, for the device */
  AG_RESULT,   /* ag_data, for the host */
  AG_REPEAT,   /* ag_repeat */
  AG_COMMIT,   /* what follows updates variables, so Ctrl-C no longer stops the step */
  AG_MOVE      /* ag_move, within the host's memory */
};

typedef struct {
  int64_t slot, offset;
} ag_place;

/* An ag_place for each buffer follows, and then the sizes. A kernel that runs a whole loop can be
 * cut between iterations: its last two sizes are how many of them to leave out at each end. */
typedef struct {
  int64_t kind;
  int64_t kernel; /* the address of an ag_kernel */
  int64_t fewest; /* a long launch is cut into multiples of so many items, unless this is 0 */
  int64_t items, group, buffers, sizes;
  int64_t effort; /* for each compute unit */
  int64_t label;  /* for the timeline */
  int64_t iterations; /* of a loop that can be cut, or 0 */
  int64_t longest;    /* so many of them at most go into one piece */
} ag_launch;

/* Each argument's last value follows, which starts as INT64_MIN. */
typedef struct {
  int64_t handle;                    /* the cl_kernel */
  int64_t slice_effort, tick_effort; /* its measured speed; these start as 0 */
} ag_kernel;

typedef struct {
  int64_t kind, slot, offset, bytes, host_slot;
} ag_transfer;

typedef struct {
  int64_t kind, slot, offset, bytes; /* the data follows, padded to words */
} ag_data;

typedef struct {
  int64_t kind, slot, offset, bytes, source_slot, source_offset;
} ag_move;

/* Within it, the size INT64_MIN + 1 + d stands for the iteration of the repeat at depth d. */
typedef struct {
  int64_t kind, iterations, words; /* so many words follow, and are repeated */
} ag_repeat;

enum { AG_DEEPEST_REPEAT = 16 };

/* Enqueues the commands and returns an error or 0. */
AG_EXPORT int ag_replay(ag_device *device, const int64_t *commands, const uint64_t *slots);

/* ---- Checks on data; see ir/checks.py and checks.c ---- */

enum { AG_RECORD_SLOT = -1, AG_SITE_BITS = 20, AG_MOST_DETAILS = 256 };

typedef struct {
  uint8_t is_clean;
  int64_t status, details[AG_MOST_DETAILS];
} ag_error_record;

enum { /* a plan's `record_use` */
  AG_NO_RECORD,
  AG_READS_RECORD, /* it updates variables, but has no checks */
  AG_CHECKS,
  AG_CHECKS_AND_WAITS_ONCE,
  AG_CHECKS_AND_WAITS
};

enum { AG_FOUND_AT_ONCE, AG_FOUND_LATER, AG_FOUND_AGAIN /* in a tensor that it spoiled */ };

typedef struct {
  int64_t finding, plan, site, details[AG_MOST_DETAILS];
} ag_failure;

typedef struct {
  uint64_t address, bytes;
} ag_span;

typedef struct {
  uint64_t *slots; /* with room for AG_RECORD_SLOT before them */
  const ag_span *inputs, *outputs; /* the tensors on the device, but for variables */
  int input_count, output_count;
} ag_operands;

/* These take a device's ordinal, and set a TensorFlow status if they fail. */
AG_EXPORT void ag_run_plan(int ordinal, void *plan, const ag_operands *operands, void *status);
AG_EXPORT void ag_raise_failed_check(int ordinal, void *status);
/* For a tensor that was written by `ag_write`. */
AG_EXPORT void ag_note_written(int ordinal, uint64_t address, uint64_t bytes);
/* The process ends with status 1, after Python has finished. */
AG_EXPORT void ag_fail_at_exit(void);

/* ---- The timeline; see runtime/timeline.py. Times are in nanoseconds. ---- */

/* What a record's amount counts: work-items for a kernel, and bytes for all else. */
enum { AG_KERNEL, AG_TO_DEVICE, AG_TO_HOST, AG_WITHIN_DEVICE, AG_FILL,
       AG_RESERVED, AG_RELEASED, /* a region, from and to the driver */
       AG_STEP /* the host's work for one plan, and the memory that the plan needs at once */ };

typedef struct {
  int64_t kind, device, thread, op, label, amount;
  int64_t began;              /* on the host's clock, just before the command was enqueued */
  int64_t queued, start, end; /* on the device's; if `queued` is 0, the others are on the host's */
} ag_record;

AG_EXPORT const char *ag_bind_timeline(ag_resolver resolve);
AG_EXPORT void ag_timeline_switch(int on);
/* Moves out the oldest records whose commands are complete, and returns their number. */
AG_EXPORT size_t ag_timeline_take(ag_record *records, size_t most, uint64_t *dropped);

typedef struct {
  void (*start)(void *status);
  void (*stop)(void *status);
  size_t (*collect)(uint8_t *buffer, size_t room, void *status); /* returns an XSpace's size */
} ag_profiler;

AG_EXPORT void ag_set_profiler(const ag_profiler *callbacks);

/* ---- TensorFlow kernels. Slots are inputs, generator states, outputs, scratch blocks. ---- */

enum { AG_ON_DEVICE, AG_ON_HOST, AG_KEYED /* on the host; its values select the plan */, AG_VARIABLE };

typedef struct {
  int dtype, kind, rank;
  int same_as; /* for a variable, the first input that is the same variable */
  const int64_t *dims;
  uint64_t data, bytes;
} ag_tensor;

typedef struct ag_op ag_op;

/* `kinds` has an entry for each input. `states` has three words for each generator. */
AG_EXPORT ag_op *ag_op_new(int64_t id, int inputs, const int *kinds, int generators,
                           const uint64_t *states);

/* The words are copied. `ag_take_retired` will give the id when the last user has released it. */
AG_EXPORT void *ag_plan_new(int64_t id, const int64_t *words, size_t count);
AG_EXPORT void ag_plan_release(void *plan);
/* Each kernel asks for its plans again. The old ones go when their room is needed. */
AG_EXPORT void ag_forget_plans(void);

typedef struct {
  ag_device *(*open_device)(int ordinal);
  ag_op *(*create)(const void *node_def, size_t bytes, void *status);
  /* NULL with a good status means that the fallback must run. */
  void *(*plan)(int64_t id, int ordinal, const ag_tensor *inputs, void *status);
  /* It sets `*has_begun` once Ctrl-C can no longer cut it short. */
  void (*fall_back)(int64_t id, int ordinal, const ag_tensor *inputs, void *context, int *has_begun,
                    void *status);
  void (*explain)(const ag_failure *failure, void *status);
  void (*optimize)(const void *graph, size_t bytes, const void *item, void *result);
} ag_callbacks;

AG_EXPORT void ag_set_callbacks(const ag_callbacks *callbacks);
/* From the log that this library of TensorFlow's writes. */
AG_EXPORT void ag_drop_false_alarms(const char *library);
enum { AG_MOST_DEVICES = 64 };
AG_EXPORT void ag_withdraw_devices(int first); /* none of them may be open */
AG_EXPORT void ag_offer_device(const char *name, const char *vendor, int64_t reported, int64_t usable,
                               uint64_t largest);
AG_EXPORT void ag_note_unopened(int ordinal, const char *reason); /* for each later error */
AG_EXPORT ag_device *ag_offered_device(int ordinal); /* NULL unless it is open */
/* The bytes that may be reserved, which are never more than the usable ones. A fraction is of what
 * the driver reports, and holds for all devices that are not open yet. */
AG_EXPORT int64_t ag_memory_limit(int ordinal);
AG_EXPORT void ag_limit_memory(int ordinal, double bytes);
AG_EXPORT void ag_limit_memory_to_fraction(double fraction);
/* Called around each plan's launches, with its variables locked: first without `outputs`, then with
 * their addresses. The word before those is the address of the generators' states for this call.
 * `shapes` is at the plan's first output. */
typedef void (*ag_checker)(int64_t id, int ordinal, const ag_tensor *inputs, const uint64_t *outputs,
                           const ag_output *shapes, void *status);
AG_EXPORT void ag_set_checker(ag_checker checker);
/* The id of a kernel or plan that is gone, or -1. Deleting must not wait for the GIL. */
AG_EXPORT int64_t ag_take_retired(void);
AG_EXPORT void ag_set_graph(void *result, const char *graph, size_t bytes);
/* A KeyboardInterrupt has ended this thread's callback. `again` raises it anew afterwards. */
AG_EXPORT void ag_callback_interrupted(int again);
/* From here on, nothing calls Python. Returns the number of calls that are still in it. */
AG_EXPORT int ag_leave_python(void);

/* For registering with TensorFlow. */
AG_EXPORT void *ag_kernel_create(void *construction);
AG_EXPORT void ag_kernel_compute(void *kernel, void *context);
AG_EXPORT void ag_kernel_update(void *kernel, void *context); /* its output is its first input */
AG_EXPORT void *ag_assign_create(void *construction);
AG_EXPORT void ag_assign_compute(void *kernel, void *context);
AG_EXPORT void ag_assign_resource_compute(void *kernel, void *context);
AG_EXPORT void ag_kernel_add_lists(void *kernel, void *context);
AG_EXPORT void ag_kernel_zero_list(void *kernel, void *context);
AG_EXPORT void ag_kernel_upload(void *kernel, void *context);   /* its input is in the host's memory */
AG_EXPORT void ag_kernel_download(void *kernel, void *context); /* its output has the bytes, as int32 */
AG_EXPORT void ag_kernel_delete(void *kernel);
AG_EXPORT void ag_kernel_synchronize(void *kernel, void *context);
