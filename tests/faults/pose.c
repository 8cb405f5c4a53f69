/* The half of the layer that answers queries as a real card would, and enforces its limits.
 *
 * cards.py describes the card in two variables. OCL_POSED_ANSWERS has words `query=bytes`, both
 * in hexadecimal. OCL_POSED_HABITS has words `control=number`, which set the layer's controls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

enum {
  DEVICE_TYPE = 0x1000, MAX_WORK_GROUP_SIZE = 0x1004, MAX_MEM_ALLOC_SIZE = 0x1010,
  LOCAL_MEM_SIZE = 0x1023, DEVICE_VERSION = 0x102F, KERNEL_WORK_GROUP_SIZE = 0x11B0,
  KERNEL_LOCAL_MEM_SIZE = 0x11B2, FIRST_EXTENSION_QUERY = 0x2000, GLOBAL_FREE_MEMORY_AMD = 0x4039,
  TYPE_DEFAULT = 1, MOST_ANSWERS = 64, LONGEST_ANSWER = 1024
};

_Atomic int64_t is_listed_twice;
_Atomic int64_t largest_kernel_group; /* some drivers allow a kernel less than the device has */

typedef struct {
  uint32_t query;
  size_t length;
  unsigned char bytes[LONGEST_ANSWER];
} answer;

static answer answers[MOST_ANSWERS];
static int answer_count;

static const answer *answer_to(uint32_t query) {
  for (int i = 0; i < answer_count; i++)
    if (answers[i].query == query) return &answers[i];
  return NULL;
}

static uint64_t limit(uint32_t query) {
  uint64_t value = UINT64_MAX;
  if (answer_to(query)) memcpy(&value, answer_to(query)->bytes, sizeof value);
  return value;
}

/* ---- Queries ---- */

#define REPLY size_t room, void *target, size_t *written

static int reply(const void *bytes, size_t length, REPLY) {
  if (target && room < length) return INVALID_VALUE;
  if (target) memcpy(target, bytes, length);
  if (written) *written = length;
  return 0;
}

static int clGetPlatformIDs(uint32_t room, void **platforms, uint32_t *count) {
  const int code = BELOW(clGetPlatformIDs)(room, platforms, count);
  if (code || !is_listed_twice) return code;
  if (platforms && room > 1) platforms[1] = platforms[0];
  if (count) *count = 2;
  return 0;
}

static int clGetPlatformInfo(void *platform, uint32_t query, REPLY) {
  const answer *found = answer_to(query);
  if (found) return reply(found->bytes, found->length, room, target, written);
  return BELOW(clGetPlatformInfo)(platform, query, room, target, written);
}

static int clGetDeviceIDs(void *platform, uint64_t type, uint32_t room, void *devices, uint32_t *count) {
  if (!(type & (limit(DEVICE_TYPE) | TYPE_DEFAULT))) return DEVICE_NOT_FOUND;
  return BELOW(clGetDeviceIDs)(platform, UINT32_MAX, room, devices, count);
}

static int clGetDeviceInfo(void *device, uint32_t query, REPLY) {
  const answer *found = answer_to(query);
  if (found && query == GLOBAL_FREE_MEMORY_AMD) {
    const size_t left = (size_t)(budget + uncounted_bytes - own_bytes) / 1024;
    const size_t total_and_largest[] = {left, left};
    const size_t length = target && room < sizeof total_and_largest ? sizeof left : sizeof total_and_largest;
    return reply(total_and_largest, length, room, target, written);
  }
  if (found) return reply(found->bytes, found->length, room, target, written);
  if (query >= FIRST_EXTENSION_QUERY) return INVALID_VALUE;
  return BELOW(clGetDeviceInfo)(device, query, room, target, written);
}

static int clGetKernelWorkGroupInfo(void *kernel, void *device, uint32_t query, REPLY) {
  const size_t group = (size_t)largest_kernel_group;
  if (query == KERNEL_WORK_GROUP_SIZE) return reply(&group, sizeof group, room, target, written);
  return BELOW(clGetKernelWorkGroupInfo)(kernel, device, query, room, target, written);
}

/* ---- Limits ---- */

int is_too_large(size_t buffer_bytes) { return buffer_bytes > limit(MAX_MEM_ALLOC_SIZE); }

int refuses_options(const char *build_options) {
  const answer *version = answer_to(DEVICE_VERSION);
  return version && strstr((const char *)version->bytes, "OpenCL 1.1") && build_options &&
         strstr(build_options, "-cl-std=CL1.2");
}

int check_launch(void *kernel, const size_t *group) {
  uint64_t local_bytes = 0;
  if (!answer_count) return 0;
  if (group && *group > (size_t)largest_kernel_group) return INVALID_WORK_GROUP_SIZE;
  clGetKernelWorkGroupInfo(kernel, NULL, KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
  return local_bytes > limit(LOCAL_MEM_SIZE) ? OUT_OF_RESOURCES : 0;
}

/* ---- Reading the card ---- */

static void read_answers(const char *text) {
  for (int used; sscanf(text, " %x=%n", &answers[answer_count].query, &used) == 1; answer_count++) {
    answer *next = &answers[answer_count];
    for (text += used; *text && *text != ' '; text += 2) sscanf(text, "%2hhx", &next->bytes[next->length++]);
  }
}

static void read_habits(const char *text) {
  Dl_info self;
  dladdr((void *)pose, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOW);
  char name[64];
  long long value;
  for (int used; sscanf(text, " %63[^=]=%lld%n", name, &value, &used) == 2; text += used)
    *(_Atomic int64_t *)dlsym(library, name) = value;
}

void pose(void **table) {
  const char *answer_text = getenv("OCL_POSED_ANSWERS"), *habit_text = getenv("OCL_POSED_HABITS");
  if (!answer_text || !habit_text || answer_count) return;
  read_answers(answer_text);
  largest_kernel_group = (int64_t)limit(MAX_WORK_GROUP_SIZE);
  read_habits(habit_text);
#define POSED(name) table[AT_##name] = name
  POSED(clGetPlatformIDs), POSED(clGetPlatformInfo), POSED(clGetDeviceIDs), POSED(clGetDeviceInfo);
  POSED(clGetKernelWorkGroupInfo);
}
