/* The part of TensorFlow's C ABI that the shim uses. Python supplies the functions' addresses,
 * so the shim builds and loads without TensorFlow. */
#ifndef ANYGPU_TENSORFLOW_H
#define ANYGPU_TENSORFLOW_H

#include <stdbool.h>

#include "checks.h"

enum {
  TF_CANCELLED = 1,
  TF_RESOURCE_EXHAUSTED = 8,
  TF_FAILED_PRECONDITION = 9,
  TF_INTERNAL = 13
};
enum { TF_UINT8 = 4 };

typedef struct {
  const void *data;
  size_t length;
  void (*deallocate)(void *data, size_t length);
} tf_buffer;

typedef struct {
  size_t struct_size;
  unsigned char on_host;
} tf_allocator_attributes;

typedef void (*tf_copy_function)(void *context, void *source, void *target);
typedef void (*tf_add_function)(void *context, void *a, void *b, void *sum);

#define TENSORFLOW_FUNCTIONS(X)                                                                 \
  X(void *, TF_NewStatus, void)                                                                 \
  X(void, TF_DeleteStatus, void *)                                                              \
  X(void, TF_SetStatus, void *, int, const char *)                                              \
  X(const char *, TF_Message, const void *)                                                     \
  X(int, TF_GetCode, const void *)                                                              \
  X(void, TF_DeleteBuffer, tf_buffer *)                                                         \
  X(void, TF_DeleteTensor, void *)                                                              \
  X(int, TF_TensorType, const void *)                                                           \
  X(int, TF_NumDims, const void *)                                                              \
  X(int64_t, TF_Dim, const void *, int)                                                         \
  X(size_t, TF_TensorByteSize, const void *)                                                    \
  X(void *, TF_TensorData, const void *)                                                        \
  X(tf_buffer *, TF_OpKernelConstruction_GetNodeDef, void *, void *)                            \
  X(void, TF_OpKernelConstruction_Failure, void *, void *)                                      \
  X(void, TF_OpKernelContext_Failure, void *, void *)                                           \
  X(void *, TF_GetStream, void *, void *)                                                       \
  X(int64_t, TF_StepId, void *)                                                                 \
  X(void, TF_AssignVariable, void *, int, int, bool, tf_copy_function, void *)                  \
  X(int, TF_NumOutputs, void *)                                                                 \
  X(void, TF_GetInput, void *, int, void **, void *)                                            \
  X(int, TF_ExpectedOutputDataType, void *, int)                                                \
  X(void *, TF_AllocateOutput, void *, int, int, const int64_t *, int, size_t, void *)          \
  X(void *, TF_ForwardInputOrAllocateOutput, void *, const int *, int, int, const int64_t *,    \
    int, int *, void *)                                                                         \
  X(void *, TF_AllocateTemp, void *, int, const int64_t *, int, tf_allocator_attributes *, void *) \
  X(void, TF_MaybeLockVariableInputMutexesInOrder, void *, bool, bool, const int *, size_t,     \
    tf_copy_function, void **, void *)                                                          \
  X(void, TF_GetInputTensorFromVariable, void *, int, bool, bool, bool, tf_copy_function,       \
    void **, void *)                                                                            \
  X(void, TF_OpKernelConstruction_GetAttrBool, void *, const char *, unsigned char *, void *)   \
  X(void, TF_OpKernelContext_ForwardRefInputToRefOutput, void *, int32_t, int32_t)              \
  X(void, TF_AssignRefVariable, void *, int, int, int, bool, bool, tf_copy_function, void *)    \
  X(void, TF_AddNVariant, void *, tf_add_function, void *)                                      \
  X(void, TF_ZerosLikeVariant, void *, tf_copy_function, void *)                                \
  X(void, TF_ReleaseVariableInputLockHolder, void *)

#define TF_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
  TENSORFLOW_FUNCTIONS(TF_MEMBER)
} tensorflow_api;

typedef struct {
  int ordinal;
  char name[256], vendor[256];
  char unopened[256]; /* why it could not be opened */
  int64_t reported, usable, bytes; /* of memory; the last is what may be reserved */
  uint64_t largest_allocation;
  ag_device *opened; /* NULL until TensorFlow makes a stream */
  checks *checks;    /* from then on */
} offered_device;

/* All of a device's streams are its one queue. A stream only remembers what to wait for. */
typedef struct {
  offered_device *device;
  volatile int64_t copy; /* the ticket of its newest copy that needs host memory */
  volatile int64_t only_copies;
} stream;

extern tensorflow_api tf;
extern ag_callbacks python;
extern offered_device offered[AG_MOST_DEVICES];
extern int offered_count;

/* Brackets each call to Python. If the interpreter is exiting, sets the status and gives false. */
bool enter_python(void *status);
void leave_python(void *status);
/* Whether Ctrl-C cut the callback short. One whose result is kept for good must then run again. */
bool must_repeat_callback(void);
void retire(int64_t id);

/* Sets the status from an error code, and returns the code. */
int report(void *status, const offered_device *device, const char *action, int error);

#endif
