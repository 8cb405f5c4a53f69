/* A kernel's plans, looked up by the shapes and host values of its inputs. */
#ifndef ANYGPU_PLANS_H
#define ANYGPU_PLANS_H

#include "../device/device.h"

enum { PLAN_BUCKETS = 64 };

typedef struct {
  int64_t id;
  volatile int64_t users;
  volatile int64_t has_run; /* and waited for its checks */
  size_t count;
  int64_t words[];
} plan;

static inline const ag_plan_header *header_of(const plan *own) { return (const ag_plan_header *)own->words; }
static inline const int64_t *commands_of(const plan *own) { return own->words + header_of(own)->commands; }
plan *plan_retain(plan *own);

typedef struct plan_entry {
  struct plan_entry *next;
  plan *plan; /* NULL: these inputs take the fallback */
  int users;  /* the cache counts as one while it lists the entry */
  int64_t calls_left; /* of its plan's lease */
  size_t key_words;
  int64_t key[];
} plan_entry;

typedef struct {
  os_mutex *lock;
  plan_entry *buckets[PLAN_BUCKETS];
  size_t bytes;
  int count, victim; /* the bucket that loses an entry next */
} plan_cache;

/* An entry with this key and one user, not yet in any cache. NULL if the host is out of memory. */
plan_entry *plan_entry_new(int ordinal, const ag_tensor *inputs, int count);
/* The cached entry with the same key and one more user, or NULL. A lease ends here. */
plan_entry *plan_find(plan_cache *cache, const plan_entry *wanted);
void plan_insert(plan_cache *cache, plan_entry *entry);
void plan_release(plan_cache *cache, plan_entry *entry);
void plan_clear(plan_cache *cache);

#endif
