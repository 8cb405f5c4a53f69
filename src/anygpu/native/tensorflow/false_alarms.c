/* The lines of TensorFlow's log that read as a failure of the device, and are none. They have no
 * switch but the level of the whole log, and Abseil's sinks are not exported on Windows. */
#include <stdio.h>
#include <string.h>

#include "../stderr_filter.h"
#include "tensorflow.h"

static const struct {
  const char *file, *start;
} FALSE_ALARMS[] = {
    /* A prefetched batch has waited for 10 s, as it does while a large step is built. */
    {"prefetch_dataset_op.cc", "SEVERE STARVATION: "},
    /* The graph optimizer of a CUDA build asks CUDA about each device that is named GPU. */
    {"utils.cc", "Failed to get device properties, error code: "},
    /* Freezing a graph, as for TFLite, starts CUDA to count its cards. */
    {"cuda_platform.cc", "failed call to cuInit: "},
};

/* Abseil writes this before its first line, even if that one is dropped. */
static const char PREFACE[] = "WARNING: All log messages before absl::InitializeLog() is called";

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

/* A line is one write, such as "W0000 00:00:1700000000.000000  1234 file.cc:56] Message\n". */
static bool is_false_alarm(const char *text, size_t bytes) {
  char line[256] = "", file[64];
  int message = 0;
  memcpy(line, text, bytes < sizeof line ? bytes : sizeof line - 1);
  if (starts_with(line, PREFACE)) return true;
  if (sscanf(line, "%*1[IWE]%*d %*s %*d %63[^:]:%*d] %n", file, &message) != 1 || !message) return false;
  for (size_t i = 0; i < sizeof FALSE_ALARMS / sizeof *FALSE_ALARMS; i++)
    if (!strcmp(file, FALSE_ALARMS[i].file) && starts_with(line + message, FALSE_ALARMS[i].start)) return true;
  return false;
}

void ag_drop_false_alarms(const char *library) { filter_stderr(library, is_false_alarm); }
