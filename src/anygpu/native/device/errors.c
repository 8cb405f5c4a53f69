/* Error codes in words. */
#include <stdio.h>

#include "device.h"

static const char *name_of(int error) {
  switch (error) {
    case -2: return "CL_DEVICE_NOT_AVAILABLE";
    case -4: return "CL_MEM_OBJECT_ALLOCATION_FAILURE";
    case -5: return "CL_OUT_OF_RESOURCES";
    case -6: return "CL_OUT_OF_HOST_MEMORY";
    case -14: return "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST";
    case -30: return "CL_INVALID_VALUE";
    case -34: return "CL_INVALID_CONTEXT";
    case -36: return "CL_INVALID_COMMAND_QUEUE";
    case -38: return "CL_INVALID_MEM_OBJECT";
    case -45: return "CL_INVALID_PROGRAM_EXECUTABLE";
    case -48: return "CL_INVALID_KERNEL";
    case -52: return "CL_INVALID_KERNEL_ARGS";
    case -54: return "CL_INVALID_WORK_GROUP_SIZE";
    case -58: return "CL_INVALID_EVENT";
    case -59: return "CL_INVALID_OPERATION";
    default: return "an error";
  }
}

void ag_explain(ag_device *device, int error, char *text, size_t bytes) {
  if (error == AG_LOST && ag_device_loss(device) == AG_RESET) {
    snprintf(text, bytes,
             "the device is lost, with all tensors on it: it no longer runs its commands, as after "
             "a reset. The process must restart; checkpoints that it finished are whole.");
  } else if (error == AG_LOST) {
    const int cause = ag_device_loss(device);
    snprintf(text, bytes,
             "the device is lost, with all tensors on it, since its driver reported %s (%d). The "
             "process must restart; checkpoints that it finished are whole.",
             name_of(cause), cause);
  } else if (error == AG_FORKED) {
    snprintf(text, bytes,
             "this process was forked from one that had opened the device, and OpenCL does not "
             "survive a fork. Use multiprocessing's 'spawn' start method.");
  } else if (error == AG_NOT_OPEN) {
    snprintf(text, bytes, "the device could not be opened.");
  } else if (error == AG_INTERRUPTED) {
    snprintf(text, bytes, "Ctrl-C was pressed.");
  } else {
    const bool is_full = error == AG_OUT_OF_DEVICE_MEMORY || error == AG_OUT_OF_HOST_MEMORY;
    snprintf(text, bytes, "the driver reported %s (%d).%s", name_of(error), error,
             is_full ? " Try a smaller batch, or close other programs." : "");
  }
}
