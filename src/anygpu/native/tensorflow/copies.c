/* Kernels that copy a tensor between the host and the device, on the calling thread. TensorFlow's
 * own copy hands its end to a thread that polls, and that to another, which wakes the caller. */
#include "tensorflow.h"

enum { MOST_AXES = 256 }; /* TensorFlow allows no more */

typedef int (*copier)(offered_device *device, void *context, void *input, void *status);

static void run(void *context, const char *action, copier copy) {
  void *status = tf.TF_NewStatus(), *input = NULL;
  const stream *on = tf.TF_GetStream(context, status);
  if (on && !report(status, on->device, action, device_fault(on->device->opened)))
    tf.TF_GetInput(context, 0, &input, status);
  if (input) {
    report(status, on->device, action, copy(on->device, context, input, status));
    tf.TF_DeleteTensor(input);
  }
  if (tf.TF_GetCode(status)) tf.TF_OpKernelContext_Failure(context, status);
  tf.TF_DeleteStatus(status);
}

/* The context keeps the memory. */
static void *new_output(void *context, const int64_t *dims, int rank, size_t bytes, void *status) {
  void *output = tf.TF_AllocateOutput(context, 0, tf.TF_ExpectedOutputDataType(context, 0), dims, rank, bytes, status);
  if (!output) return NULL;
  void *data = tf.TF_TensorData(output);
  tf.TF_DeleteTensor(output);
  return data;
}

static int upload(offered_device *device, void *context, void *input, void *status) {
  int64_t dims[MOST_AXES];
  const int rank = tf.TF_NumDims(input);
  const size_t bytes = tf.TF_TensorByteSize(input);
  for (int axis = 0; axis < rank; axis++) dims[axis] = tf.TF_Dim(input, axis);
  const uint64_t address = (uint64_t)(uintptr_t)new_output(context, dims, rank, bytes, status);
  if (!address) return 0;
  ag_note_written(device->ordinal, address, bytes);
  return ag_write(address, tf.TF_TensorData(input), bytes);
}

/* Only int32 results stay in the host's memory, so those hold the bytes. */
static int download(offered_device *device, void *context, void *input, void *status) {
  const ag_span source = {(uint64_t)(uintptr_t)tf.TF_TensorData(input), tf.TF_TensorByteSize(input)};
  const int64_t words = (int64_t)(source.bytes + 3) / 4;
  int32_t *target = new_output(context, &words, 1, (size_t)words * 4, status);
  if (!target || !words) return 0;
  target[words - 1] = 0;
  return checks_read(device->checks, target, source);
}

void ag_kernel_upload(void *kernel, void *context) {
  (void)kernel;
  run(context, "a copy to the device", upload);
}

void ag_kernel_download(void *kernel, void *context) {
  (void)kernel;
  run(context, "a copy to the host", download);
}
