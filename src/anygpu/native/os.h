/* All that the shim needs from the operating system. */
#ifndef ANYGPU_OS_H
#define ANYGPU_OS_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define AG_EXPORT __declspec(dllexport)
#else
#define AG_EXPORT __attribute__((visibility("default")))
#endif

#ifdef _MSC_VER
#define AG_THREAD_LOCAL __declspec(thread)
#else /* MinGW too, which would ignore the form above and share the variable */
#define AG_THREAD_LOCAL __thread
#endif

/* A word that threads share without a lock: loads acquire, and stores release. */
#ifdef _MSC_VER
#include <intrin.h>
static inline int64_t os_load(const volatile int64_t *word) {
  return _InterlockedCompareExchange64((volatile int64_t *)word, 0, 0);
}
static inline void os_store(volatile int64_t *word, int64_t value) {
  _InterlockedExchange64(word, value);
}
static inline int64_t os_add(volatile int64_t *word, int64_t amount) {
  return _InterlockedExchangeAdd64(word, amount) + amount;
}
#else
static inline int64_t os_load(const volatile int64_t *word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
static inline void os_store(volatile int64_t *word, int64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
static inline int64_t os_add(volatile int64_t *word, int64_t amount) {
  return __atomic_add_fetch(word, amount, __ATOMIC_ACQ_REL);
}
#endif

/* A clock that never goes back. A signal handler may read it. */
int64_t os_nanoseconds(void);
/* The time since 1970. */
int64_t os_unix_nanoseconds(void);

/* In nanoseconds, about. */
#ifdef _WIN32
#define OS_SHORTEST_SLEEP 500000
#else
#define OS_SHORTEST_SLEEP 60000
#endif
void os_sleep(int64_t nanoseconds);

/* What TensorFlow's profiler derives this thread's number from. */
int64_t os_thread_id(void);

typedef struct os_mutex os_mutex;

os_mutex *os_mutex_new(void);
void os_mutex_delete(os_mutex *mutex);
void os_lock(os_mutex *mutex);
void os_unlock(os_mutex *mutex);

void *os_allocate_aligned(size_t bytes, size_t alignment);
void os_free_aligned(void *memory);
/* A hint that the memory is large and is walked with long strides. */
void os_prefer_large_pages(void *memory, size_t bytes);

/* A function of the Python interpreter that this process runs, or NULL. */
void *os_python_symbol(const char *name);

#endif
