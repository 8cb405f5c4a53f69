/* The one TensorFlow kernel behind every op and cluster: find the plan, allocate, replay. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plans.h"
#include "tensorflow.h"
#include "../device/timeline.h"

typedef struct {
  uint64_t low, high, key; /* the counter's halves come first */
} philox;

struct ag_op {
  int64_t id;
  int inputs, variables, generators;
  philox *states;
  plan_cache plans;
  int *positions; /* 0, 1, ... for locking the variables */
  int kinds[];
};

/* One execution of a kernel. */
typedef struct {
  ag_op *op;
  void *context, *status, *variable_locks;
  offered_device *device;
  ag_tensor *inputs;
  int read; /* how many of them are filled in */
  int outputs;
} call;

static bool failed(const call *c) { return tf.TF_GetCode(c->status) != 0; }

static uint64_t data_of(const void *tensor) { return (uint64_t)(uintptr_t)tf.TF_TensorData(tensor); }

static ag_span span_of(const void *tensor) { return (ag_span){data_of(tensor), tf.TF_TensorByteSize(tensor)}; }

static void *checked(const call *c, void *memory) {
  if (!memory) report(c->status, c->device, "an allocation", AG_OUT_OF_HOST_MEMORY);
  return memory;
}

ag_op *ag_op_new(int64_t id, int inputs, const int *kinds, int generators, const uint64_t *states) {
  const size_t state_bytes = (size_t)generators * sizeof(philox);
  ag_op *op = calloc(1, sizeof *op + 2 * (size_t)inputs * sizeof *kinds + state_bytes);
  if (!op) return NULL;
  op->id = id;
  op->inputs = inputs;
  op->positions = op->kinds + inputs;
  op->plans.lock = os_mutex_new();
  if (!op->plans.lock) {
    free(op);
    return NULL;
  }
  for (int i = 0; i < inputs; i++) {
    op->kinds[i] = kinds[i];
    if (kinds[i] == AG_VARIABLE) op->positions[op->variables++] = i;
  }
  op->generators = generators;
  op->states = (philox *)(op->positions + inputs);
  if (generators) memcpy(op->states, states, state_bytes);
  return op;
}

void *ag_kernel_create(void *construction) {
  void *status = tf.TF_NewStatus();
  ag_op *op = NULL;
  tf_buffer *node = tf.TF_OpKernelConstruction_GetNodeDef(construction, status);
  if (node && enter_python(status)) {
    do op = python.create(node->data, node->length, status);
    while (must_repeat_callback());
    leave_python(NULL);
  }
  if (!op && !tf.TF_GetCode(status)) tf.TF_SetStatus(status, TF_INTERNAL, "anygpu: no kernel was made");
  if (!op) tf.TF_OpKernelConstruction_Failure(construction, status);
  if (node) tf.TF_DeleteBuffer(node);
  tf.TF_DeleteStatus(status);
  return op;
}

void ag_kernel_delete(void *kernel) {
  ag_op *op = kernel;
  if (!op) return;
  retire(op->id);
  plan_clear(&op->plans);
  os_mutex_delete(op->plans.lock);
  free(op);
}

/* ---- Inputs ---- */

/* TensorFlow calls this when a variable's buffer is shared with an earlier read. */
static void copy_variable(void *context, void *source, void *target) {
  void *status = tf.TF_NewStatus();
  const stream *on = tf.TF_GetStream(context, status);
  int error = checks_note_copy(on->device->checks, span_of(target), span_of(source));
  if (!error) error = device_copy(data_of(target), data_of(source), tf.TF_TensorByteSize(source));
  if (error) {
    device_lose(on->device->opened, error); /* TensorFlow gives the variable the copy anyway */
    report(status, on->device, "a copy of a variable", error);
    tf.TF_OpKernelContext_Failure(context, status);
  }
  tf.TF_DeleteStatus(status);
  tf.TF_DeleteTensor(source);
  tf.TF_DeleteTensor(target);
}

static void describe(call *c, ag_tensor *input, void *tensor) {
  input->dtype = tf.TF_TensorType(tensor);
  input->rank = tf.TF_NumDims(tensor);
  input->data = data_of(tensor);
  input->bytes = tf.TF_TensorByteSize(tensor);
  int64_t *dims = checked(c, malloc(((size_t)input->rank + 1) * sizeof *dims));
  for (int axis = 0; dims && axis < input->rank; axis++) dims[axis] = tf.TF_Dim(tensor, axis);
  input->dims = dims;
}

/* The handle is dropped at once: the context, or the locked variable, keeps the memory. So a
 * variable that is passed twice is not taken for shared, and gives the same address twice. */
static void read_input(call *c, int i) {
  ag_tensor *input = &c->inputs[i];
  void *tensor = NULL;
  input->kind = c->op->kinds[i];
  if (input->kind == AG_VARIABLE)
    tf.TF_GetInputTensorFromVariable(c->context, i, true, false, false, copy_variable, &tensor, c->status);
  else
    tf.TF_GetInput(c->context, i, &tensor, c->status);
  if (!tensor) {
    if (!failed(c)) tf.TF_SetStatus(c->status, TF_FAILED_PRECONDITION, "a variable has no value");
    return;
  }
  describe(c, input, tensor);
  tf.TF_DeleteTensor(tensor);
  input->same_as = i;
  for (int k = 0; input->kind == AG_VARIABLE && input->bytes && k < i; k++)
    if (c->inputs[k].kind == AG_VARIABLE && c->inputs[k].data == input->data)
      input->same_as = c->inputs[k].same_as;
}

static void read_inputs(call *c) {
  const ag_op *op = c->op;
  if (op->variables)
    tf.TF_MaybeLockVariableInputMutexesInOrder(c->context, true, false, op->positions, (size_t)op->variables,
                                               copy_variable, &c->variable_locks, c->status);
  while (c->read < op->inputs && !failed(c)) read_input(c, c->read++);
}

/* ---- Running ---- */

static bool can_exist(const call *c, int64_t bytes) {
  if ((uint64_t)bytes <= c->device->largest_allocation) return true;
  char message[512];
  snprintf(message, sizeof message,
           "OOM: a tensor needs %" PRId64 " bytes, and the largest allocation on GPU:%d (%s) is %" PRIu64
           " bytes. Try a smaller batch.",
           bytes, c->device->ordinal, c->device->name, c->device->largest_allocation);
  tf.TF_SetStatus(c->status, TF_RESOURCE_EXHAUSTED, message);
  return false;
}

static const ag_output *next_output(const ag_output *output) {
  return (const ag_output *)(WORDS_AFTER(output) + output->rank);
}

/* What must be in the device's memory at once. */
static int64_t bytes_needed(const call *c, const ag_output *output, const int64_t *block_bytes, int blocks) {
  double total = 0; /* the sum may not fit in 63 bits */
  for (int i = 0; i < c->op->inputs; i++)
    if (c->inputs[i].same_as == i && c->inputs[i].kind != AG_ON_HOST) total += (double)c->inputs[i].bytes;
  for (int i = 0; i < c->outputs; i++, output = next_output(output)) total += (double)output->bytes;
  for (int i = 0; i < blocks; i++) total += (double)block_bytes[i];
  return total < 9e18 ? (int64_t)total : INT64_MAX;
}

static void out_of_memory(const call *c, int64_t needed) {
  char message[512];
  snprintf(message, sizeof message,
           "OOM: this step needs %" PRId64 " bytes at once, and GPU:%d (%s) has %" PRId64
           " bytes%s. No variable has changed. Try a smaller batch.",
           needed, c->device->ordinal, c->device->name, c->device->bytes,
           needed > c->device->bytes ? "" : ", of which other tensors or programs hold too many");
  tf.TF_SetStatus(c->status, TF_RESOURCE_EXHAUSTED, message);
}

static void draw(ag_op *op, const int64_t *blocks, philox *states) {
  os_lock(op->plans.lock);
  for (int k = 0; k < op->generators; k++) {
    states[k] = op->states[k];
    op->states[k].low += (uint64_t)blocks[k];
    op->states[k].high += op->states[k].low < (uint64_t)blocks[k];
  }
  os_unlock(op->plans.lock);
}

static ag_checker checker;

void ag_set_checker(ag_checker wanted) { checker = wanted; }

static void check(const call *c, const uint64_t *outputs, const ag_output *shapes) {
  if (!checker || failed(c) || !enter_python(c->status)) return;
  checker(c->op->id, c->device->ordinal, c->inputs, outputs, shapes, c->status);
  leave_python(c->status);
}

static void launch(const call *c, plan *chosen, const ag_operands *operands) {
  const int error = report(c->status, c->device, "a launch", checks_replay(c->device->checks, chosen, operands));
  const bool is_refusal = error < 0 && !device_fault(c->device->opened);
  if (!is_refusal || !c->op->variables) return;
  char message[1024];
  snprintf(message, sizeof message, "%s Variables may hold a part of this step's update.", tf.TF_Message(c->status));
  tf.TF_SetStatus(c->status, tf.TF_GetCode(c->status), message);
}

static void *allocate_scratch(const call *c, const int64_t *bytes) {
  tf_allocator_attributes on_device = {sizeof(size_t) + 1, 0};
  return tf.TF_AllocateTemp(c->context, TF_UINT8, bytes, 1, &on_device, c->status);
}

/* A collective op runs its Add or Div with the first input as the output. A plan's outputs must not
 * overlap its inputs, so `*detour` takes the result, and `*shared` is where to copy it. TensorFlow
 * refuses to allocate such an output with an internal error. */
static uint64_t allocate_output(const call *c, int i, const ag_output *wanted, void **detour, uint64_t *shared) {
  static const int first = 0;
  const int64_t *dims = WORDS_AFTER(wanted);
  void *output = tf.TF_AllocateOutput(c->context, i, tf.TF_ExpectedOutputDataType(c->context, i), dims,
                                      (int)wanted->rank, (size_t)wanted->bytes, c->status);
  const bool shares = !output && c->outputs == 1 && tf.TF_GetCode(c->status) == TF_INTERNAL;
  if (shares) {
    tf.TF_SetStatus(c->status, 0, "");
    output = tf.TF_ForwardInputOrAllocateOutput(c->context, &first, 1, i, dims, (int)wanted->rank, NULL, c->status);
  }
  if (!output) return 0;
  const uint64_t address = data_of(output);
  tf.TF_DeleteTensor(output);
  if (!shares) return address;
  *shared = address;
  *detour = allocate_scratch(c, &wanted->bytes);
  return *detour ? data_of(*detour) : 0;
}

/* Everything is allocated before the first launch, so running out changes no variable. */
static void replay(call *c, plan *chosen) {
  const ag_plan_header *header = header_of(chosen);
  const int64_t began = timeline_now(), *block_bytes = WORDS_AFTER(header) + header->generators;
  const int inputs = c->op->inputs, outputs = c->outputs, generators = c->op->generators, blocks = (int)header->blocks;
  const ag_output *const shapes = (const ag_output *)(block_bytes + blocks), *output = shapes;
  const size_t count = (size_t)(inputs + 1 + outputs + blocks), spans_bytes = (size_t)(inputs + outputs) * sizeof(ag_span);
  ag_span *spans = checked(c, malloc(spans_bytes + (1 + count) * sizeof(uint64_t) + (size_t)generators * sizeof(philox)));
  void **scratch = checked(c, calloc((size_t)blocks + 1, sizeof *scratch));
  if (failed(c)) {
    free(spans);
    free(scratch);
    return;
  }
  uint64_t *const slots = (uint64_t *)(spans + inputs + outputs) - AG_RECORD_SLOT, *slot = slots;
  ag_operands operands = {slots, spans + outputs, spans, 0, 0};
  for (const ag_tensor *input = c->inputs; input < c->inputs + inputs; input++) {
    *slot++ = input->data;
    if (input->kind == AG_ON_DEVICE) spans[outputs + operands.input_count++] = (ag_span){input->data, input->bytes};
  }
  if (generators) draw(c->op, WORDS_AFTER(header), (philox *)(slots + count));
  *slot++ = (uint64_t)(uintptr_t)(slots + count);
  const int64_t needed = bytes_needed(c, shapes, block_bytes, blocks);
  if (needed > c->device->bytes) out_of_memory(c, needed);
  void *detour = NULL;
  uint64_t shared = 0;
  bool is_possible = !failed(c);
  for (int i = 0; i < outputs && !failed(c) && (is_possible = can_exist(c, output->bytes)); i++, output = next_output(output)) {
    *slot = allocate_output(c, i, output, &detour, &shared);
    if (i >= header->host_outputs) spans[operands.output_count++] = (ag_span){shared ? shared : *slot, (uint64_t)output->bytes};
    slot++;
  }
  for (int i = 0; i < blocks && !failed(c) && (is_possible = can_exist(c, block_bytes[i])); i++) {
    scratch[i] = allocate_scratch(c, &block_bytes[i]);
    if (scratch[i]) *slot++ = data_of(scratch[i]);
  }
  if (is_possible && tf.TF_GetCode(c->status) == TF_RESOURCE_EXHAUSTED) out_of_memory(c, needed);
  check(c, NULL, shapes);
  if (!failed(c)) launch(c, chosen, &operands);
  check(c, slots + inputs + 1, shapes);
  if (!failed(c) && detour)
    report(c->status, c->device, "a copy", device_copy(shared, data_of(detour), tf.TF_TensorByteSize(detour)));
  /* Whatever reuses this memory is behind these launches in the queue. */
  if (detour) tf.TF_DeleteTensor(detour);
  for (int i = 0; scratch[i]; i++) tf.TF_DeleteTensor(scratch[i]);
  free(scratch);
  free(spans);
  timeline_note(began, c->device->opened, AG_STEP, 0, failed(c) ? 0 : (uint64_t)needed, NULL);
}

static plan_entry *find_plan(call *c) {
  plan_cache *cache = &c->op->plans;
  plan_entry *wanted = checked(c, plan_entry_new(c->device->ordinal, c->inputs, c->op->inputs));
  plan_entry *cached = wanted ? plan_find(cache, wanted) : NULL;
  if (cached || !wanted) {
    free(wanted);
    return cached;
  }
  if (enter_python(c->status)) {
    do wanted->plan = python.plan(c->op->id, c->device->ordinal, c->inputs, c->status);
    while (ag_is_committed() && must_repeat_callback() && !wanted->plan);
    leave_python(c->status);
  }
  if (!failed(c)) plan_insert(cache, wanted);
  return wanted;
}

static bool verify(const call *c, ag_span tensor) {
  return !report(c->status, c->device, "waiting", checks_verify(c->device->checks, tensor));
}

/* The host is about to read the inputs, and the error record does not hold back what it writes. */
static void fall_back(const call *c) {
  for (const ag_tensor *input = c->inputs; input < c->inputs + c->op->inputs; input++) {
    const bool is_on_device = input->kind == AG_ON_DEVICE || input->kind == AG_VARIABLE;
    if (is_on_device && !verify(c, (ag_span){input->data, input->bytes})) return;
  }
  if (!enter_python(c->status)) return;
  int has_begun = 0;
  do python.fall_back(c->op->id, c->device->ordinal, c->inputs, c->context, &has_begun, c->status);
  while ((has_begun || ag_is_committed()) && must_repeat_callback() && !has_begun);
  if (c->op->variables && !failed(c)) interrupts_commit();
  leave_python(c->status);
}

static void run(call *c) {
  plan_entry *entry = find_plan(c);
  const bool is_recorded = os_load(&timeline_is_on);
  if (is_recorded) timeline_set_op(c->op->id);
  if (!failed(c) && entry->plan) {
    replay(c, entry->plan);
  } else if (!failed(c)) {
    fall_back(c);
  }
  if (is_recorded) timeline_set_op(-1);
  if (entry) plan_release(&c->op->plans, entry);
}

/* An eager op that TensorFlow runs by itself has no step, and is one of its own. */
static int64_t step_of(void *context) {
  static volatile int64_t last_op = (int64_t)1 << 62;
  const int64_t step = tf.TF_StepId(context);
  return step ? step : os_add(&last_op, 1);
}

static call begin(void *kernel, void *context) {
  call c = {kernel, context, tf.TF_NewStatus(), NULL, NULL, NULL, 0, 0};
  const stream *on = tf.TF_GetStream(context, c.status);
  interrupts_enter_step(step_of(context));
  if (on) c.device = on->device;
  if (on) report(c.status, c.device, "an op", device_fault(c.device->opened));
  return c;
}

static void end(call *c) {
  interrupts_enter_step(0);
  if (c->variable_locks) tf.TF_ReleaseVariableInputLockHolder(c->variable_locks);
  for (int i = 0; i < c->read; i++) free((void *)c->inputs[i].dims);
  free(c->inputs);
  if (failed(c)) tf.TF_OpKernelContext_Failure(c->context, c->status);
  tf.TF_DeleteStatus(c->status);
}

static void compute(void *kernel, void *context, bool forwards) {
  call c = begin(kernel, context);
  c.outputs = forwards ? 0 : tf.TF_NumOutputs(context); /* no plan computes a reference */
  if (!failed(&c)) c.inputs = checked(&c, calloc((size_t)c.op->inputs + 1, sizeof *c.inputs));
  if (!failed(&c)) read_inputs(&c);
  if (!failed(&c)) run(&c);
  end(&c);
}

void ag_kernel_compute(void *kernel, void *context) { compute(kernel, context, false); }

void ag_kernel_update(void *kernel, void *context) {
  tf.TF_OpKernelContext_ForwardRefInputToRefOutput(context, 0, 0);
  compute(kernel, context, true);
}

/* All that this kernel remembers is whether to check shapes: it is NULL if not. */
void *ag_assign_create(void *construction) {
  static char checks_shapes;
  unsigned char wanted = 1;
  void *status = tf.TF_NewStatus();
  tf.TF_OpKernelConstruction_GetAttrBool(construction, "validate_shape", &wanted, status);
  tf.TF_DeleteStatus(status);
  return wanted ? &checks_shapes : NULL;
}

/* TensorFlow assigns by handing the value's buffer to the variable, which the error record cannot
 * hold back. So the host first makes sure that no check has failed. */
static bool may_assign(const call *c) {
  void *value = NULL;
  if (!failed(c)) tf.TF_GetInput(c->context, 1, &value, c->status);
  if (!value) return false;
  const ag_span span = span_of(value);
  tf.TF_DeleteTensor(value);
  if (!verify(c, span)) return false;
  interrupts_commit();
  return true;
}

void ag_assign_compute(void *kernel, void *context) {
  call c = begin(NULL, context);
  if (may_assign(&c)) tf.TF_AssignRefVariable(context, 0, 0, 1, true, kernel != NULL, copy_variable, c.status);
  end(&c);
}

void ag_assign_resource_compute(void *kernel, void *context) {
  call c = begin(NULL, context);
  if (may_assign(&c)) tf.TF_AssignVariable(context, 0, 1, kernel != NULL, copy_variable, c.status);
  end(&c);
}

void ag_kernel_synchronize(void *kernel, void *context) {
  call c = begin(kernel, context);
  if (!failed(&c) && !report(c.status, c.device, "waiting", ag_finish(c.device->opened))) verify(&c, (ag_span){0, 0});
  end(&c);
}

/* ---- Lists in the executor's loops ---- */

/* TensorFlow walks them and lends each item to a callback. Whatever its header says, it deletes
 * those tensors itself. */
static AG_THREAD_LOCAL ag_op *adding; /* its callback has no place for the kernel */

/* To Python this is an AssignAddVariableOp, whose variable is the sum. */
static void add_items(void *context, void *a, void *b, void *sum) {
  void *operands[] = {sum, b};
  call c = begin(adding, context);
  if (!failed(&c)) c.inputs = checked(&c, calloc(2, sizeof *c.inputs));
  for (; c.read < 2 && !failed(&c); c.read++) {
    c.inputs[c.read].kind = c.op->kinds[c.read];
    c.inputs[c.read].same_as = c.read;
    describe(&c, &c.inputs[c.read], operands[c.read]);
  }
  if (!failed(&c))
    report(c.status, c.device, "a copy", device_copy(data_of(sum), data_of(a), tf.TF_TensorByteSize(a)));
  if (!failed(&c)) run(&c);
  if (!failed(&c)) report(c.status, c.device, "a sum", checks_note_sum(c.device->checks, span_of(sum), span_of(a)));
  end(&c);
}

void ag_kernel_add_lists(void *kernel, void *context) {
  call c = begin(kernel, context);
  adding = kernel;
  if (!failed(&c)) tf.TF_AddNVariant(context, add_items, c.status);
  end(&c);
}

static void zero_item(void *context, void *item, void *zeros) {
  const char zero = 0;
  (void)item;
  call c = begin(NULL, context);
  if (!failed(&c)) ag_note_written(c.device->ordinal, data_of(zeros), tf.TF_TensorByteSize(zeros));
  if (!failed(&c))
    report(c.status, c.device, "a fill", device_fill(data_of(zeros), &zero, 1, tf.TF_TensorByteSize(zeros)));
  end(&c);
}

void ag_kernel_zero_list(void *kernel, void *context) {
  call c = begin(kernel, context);
  if (!failed(&c)) tf.TF_ZerosLikeVariant(context, zero_item, c.status);
  end(&c);
}
