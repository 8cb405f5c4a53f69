#ifndef _WIN32
#define _GNU_SOURCE
#endif
#include "os.h"

#include <stdlib.h>

#ifdef _WIN32

#include <malloc.h>
#include <windows.h>
#include <psapi.h>

int64_t os_nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
  return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

int64_t os_unix_nanoseconds(void) {
  FILETIME now; /* in tenths of a microsecond since 1601 */
  GetSystemTimePreciseAsFileTime(&now);
  return (((int64_t)now.dwHighDateTime << 32 | now.dwLowDateTime) - 116444736000000000) * 100;
}

/* Sleep() and ordinary timers take 16 ms. Where there is no better one, the thread only yields. */
void os_sleep(int64_t nanoseconds) {
  enum { HIGH_RESOLUTION = 2 };
  HANDLE timer = CreateWaitableTimerExW(NULL, NULL, HIGH_RESOLUTION, TIMER_ALL_ACCESS);
  LARGE_INTEGER due;
  due.QuadPart = -(nanoseconds / 100); /* negative means from now */
  if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, FALSE)) WaitForSingleObject(timer, INFINITE);
  else SwitchToThread();
  if (timer) CloseHandle(timer);
}

AG_EXPORT uint64_t ag_host_memory(void) {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  return GlobalMemoryStatusEx(&status) ? status.ullTotalPhys : 0;
}

int64_t os_thread_id(void) { return GetCurrentThreadId(); }

struct os_mutex {
  SRWLOCK lock;
};

os_mutex *os_mutex_new(void) { return calloc(1, sizeof(os_mutex)); }
void os_mutex_delete(os_mutex *mutex) { free(mutex); }
void os_lock(os_mutex *mutex) { AcquireSRWLockExclusive(&mutex->lock); }
void os_unlock(os_mutex *mutex) { ReleaseSRWLockExclusive(&mutex->lock); }

void *os_allocate_aligned(size_t bytes, size_t alignment) {
  return _aligned_malloc(bytes, alignment);
}
void os_free_aligned(void *memory) { _aligned_free(memory); }
void os_prefer_large_pages(void *memory, size_t bytes) { (void)memory, (void)bytes; }

void *os_python_symbol(const char *name) {
  HMODULE modules[1024];
  DWORD bytes = 0;
  K32EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &bytes);
  for (size_t i = 0; i < bytes / sizeof *modules && i < 1024; i++) {
    FARPROC found = GetProcAddress(modules[i], name);
    if (found) return (void *)found;
  }
  return NULL;
}

#else

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int64_t read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t os_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }
int64_t os_unix_nanoseconds(void) { return read_clock(CLOCK_REALTIME); }

void os_sleep(int64_t nanoseconds) {
  const struct timespec length = {nanoseconds / 1000000000, nanoseconds % 1000000000};
  nanosleep(&length, NULL);
}

AG_EXPORT uint64_t ag_host_memory(void) {
  const long pages = sysconf(_SC_PHYS_PAGES);
  return pages > 0 ? (uint64_t)pages * (uint64_t)sysconf(_SC_PAGESIZE) : 0;
}

int64_t os_thread_id(void) {
#ifdef __APPLE__
  uint64_t id = 0;
  pthread_threadid_np(NULL, &id);
  return (int64_t)id;
#else
  return (int64_t)(uintptr_t)pthread_self();
#endif
}

struct os_mutex {
  pthread_mutex_t lock;
};

os_mutex *os_mutex_new(void) {
  os_mutex *mutex = malloc(sizeof *mutex);
  if (mutex) pthread_mutex_init(&mutex->lock, NULL);
  return mutex;
}
void os_mutex_delete(os_mutex *mutex) {
  pthread_mutex_destroy(&mutex->lock);
  free(mutex);
}
void os_lock(os_mutex *mutex) { pthread_mutex_lock(&mutex->lock); }
void os_unlock(os_mutex *mutex) { pthread_mutex_unlock(&mutex->lock); }

void *os_allocate_aligned(size_t bytes, size_t alignment) {
  void *memory;
  return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}
void os_free_aligned(void *memory) { free(memory); }

void os_prefer_large_pages(void *memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#else
  (void)memory, (void)bytes;
#endif
}

void *os_python_symbol(const char *name) { return dlsym(RTLD_DEFAULT, name); }

#endif
