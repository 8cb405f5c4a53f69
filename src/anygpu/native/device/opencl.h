/* The few OpenCL 1.2 functions that the shim calls. Python supplies their addresses, so the shim
 * uses the same loader as pyopencl, and builds without OpenCL's headers. */
#ifndef ANYGPU_OPENCL_H
#define ANYGPU_OPENCL_H

#include <stddef.h>
#include <stdint.h>

#define CL_MEM_READ_WRITE 1
#define CL_MEM_USE_HOST_PTR 8
#define CL_MEM_ALLOC_HOST_PTR 16
#define CL_EVENT_COMMAND_EXECUTION_STATUS 0x11D3
#define CL_DEVICE_GLOBAL_FREE_MEMORY_AMD 0x4039

#define CL_EVENTS uint32_t, void *const *, void **

#define OPENCL_FUNCTIONS(X)                                                                      \
  X(int, clGetDeviceInfo, void *, uint32_t, size_t, void *, size_t *)                            \
  X(void *, clCreateBuffer, void *, uint64_t, size_t, void *, int *)                             \
  X(int, clReleaseMemObject, void *)                                                             \
  X(int, clEnqueueWriteBuffer, void *, void *, uint32_t, size_t, size_t, const void *, CL_EVENTS) \
  X(int, clEnqueueReadBuffer, void *, void *, uint32_t, size_t, size_t, void *, CL_EVENTS)       \
  X(int, clEnqueueCopyBuffer, void *, void *, void *, size_t, size_t, size_t, CL_EVENTS)         \
  X(int, clEnqueueFillBuffer, void *, void *, const void *, size_t, size_t, size_t, CL_EVENTS)   \
  X(int, clSetKernelArg, void *, uint32_t, size_t, const void *)                                 \
  X(int, clEnqueueNDRangeKernel, void *, void *, uint32_t, const size_t *, const size_t *,       \
    const size_t *, CL_EVENTS)                                                                   \
  X(int, clEnqueueMarkerWithWaitList, void *, CL_EVENTS)                                         \
  X(int, clFlush, void *)                                                                        \
  X(int, clWaitForEvents, uint32_t, void *const *)                                               \
  X(int, clGetEventInfo, void *, uint32_t, size_t, void *, size_t *)                             \
  X(int, clRetainEvent, void *)                                                                  \
  X(int, clReleaseEvent, void *)

#define CL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
  OPENCL_FUNCTIONS(CL_MEMBER)
} opencl_api;

extern opencl_api cl;

#endif
