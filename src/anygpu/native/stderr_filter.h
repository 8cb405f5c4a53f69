#ifndef ANYGPU_STDERR_FILTER_H
#define ANYGPU_STDERR_FILTER_H

#include <stdbool.h>
#include <stddef.h>

/* Given the bytes of one write, on any thread. They end with no zero. */
typedef bool (*stderr_filter)(const char *text, size_t bytes);

/* Drops some of what one loaded library writes to standard error. Does nothing where it cannot. */
void filter_stderr(const char *library, stderr_filter drops);

#endif
