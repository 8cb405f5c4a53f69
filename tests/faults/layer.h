/* What the layer's two halves share: layer.c misbehaves, and pose.c answers as a real card. */
#ifndef LAYER_H
#define LAYER_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Places in the ICD dispatch table, which never change. */
enum {
  AT_clGetPlatformIDs = 0, AT_clGetPlatformInfo = 1, AT_clGetDeviceIDs = 2, AT_clGetDeviceInfo = 3,
  AT_clCreateContext = 4, AT_clCreateCommandQueue = 9, AT_clCreateBuffer = 14,
  AT_clReleaseMemObject = 18, AT_clGetMemObjectInfo = 20, AT_clCreateProgramWithSource = 26,
  AT_clCreateProgramWithBinary = 27, AT_clBuildProgram = 30, AT_clGetProgramInfo = 32,
  AT_clCreateKernel = 34, AT_clSetKernelArg = 38, AT_clGetKernelWorkGroupInfo = 40,
  AT_clWaitForEvents = 41, AT_clGetEventInfo = 42,
  AT_clRetainEvent = 43, AT_clReleaseEvent = 44, AT_clFlush = 46, AT_clFinish = 47,
  AT_clEnqueueReadBuffer = 48, AT_clEnqueueWriteBuffer = 49, AT_clEnqueueCopyBuffer = 50,
  AT_clEnqueueNDRangeKernel = 59, AT_clEnqueueNativeKernel = 61, AT_clEnqueueFillBuffer = 102,
  AT_clEnqueueMarkerWithWaitList = 105, AT_clCreateCommandQueueWithProperties = 123, ENTRIES = 256
};
enum { MEM_FLAGS = 0x1101, MEM_SIZE = 0x1102, SUBMITTED = 2 };
enum {
  DEVICE_NOT_FOUND = -1, NO_MEMORY = -4, OUT_OF_RESOURCES = -5, WAITED_FOR_A_FAILURE = -14,
  INVALID_VALUE = -30, INVALID_BUILD_OPTIONS = -43, INVALID_WORK_GROUP_SIZE = -54,
  INVALID_BUFFER_SIZE = -61
};

extern void *const *below;
#define BELOW(name) ((__typeof__(&name))below[AT_##name])

extern _Atomic int64_t budget, own_bytes, uncounted_bytes;

/* Takes on the card that the environment describes, if any, and adds its entries to the table. */
void pose(void **table);
/* The card's limits. Without a card there are none. */
int is_too_large(size_t buffer_bytes);
int refuses_options(const char *build_options);
int check_launch(void *kernel, const size_t *group); /* an error or 0 */

#endif
