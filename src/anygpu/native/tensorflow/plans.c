#include "plans.h"

#include <stdlib.h>
#include <string.h>

#include "tensorflow.h"

enum { MOST_PLANS = 1024, MOST_BYTES = 16 << 20 }; /* for one kernel; a miss costs only binding */

static volatile int64_t generation;

void ag_forget_plans(void) { os_add(&generation, 1); }

void *ag_plan_new(int64_t id, const int64_t *words, size_t count) {
  plan *made = malloc(sizeof *made + count * sizeof *words);
  if (!made) return NULL;
  *made = (plan){.id = id, .users = 1, .count = count};
  memcpy(made->words, words, count * sizeof *words);
  return made;
}

plan *plan_retain(plan *own) {
  os_add(&own->users, 1);
  return own;
}

void ag_plan_release(void *released) {
  plan *own = released;
  if (os_add(&own->users, -1)) return;
  retire(own->id);
  free(own);
}

static size_t value_words(const ag_tensor *input) {
  return input->kind == AG_KEYED ? (size_t)(input->bytes + 7) / 8 : 0;
}

plan_entry *plan_entry_new(int ordinal, const ag_tensor *inputs, int count) {
  size_t words = 1;
  for (int i = 0; i < count; i++) words += 1 + (size_t)inputs[i].rank + value_words(&inputs[i]);
  plan_entry *entry = calloc(1, sizeof *entry + words * sizeof *entry->key);
  if (!entry) return NULL;
  entry->users = 1;
  entry->key_words = words;
  int64_t *word = entry->key;
  *word++ = os_load(&generation) << 16 | ordinal;
  for (const ag_tensor *input = inputs; input < inputs + count; input++) {
    *word++ = (int64_t)input->same_as << 32 | input->dtype << 16 | input->rank;
    for (int axis = 0; axis < input->rank; axis++) *word++ = input->dims[axis];
    if (value_words(input)) memcpy(word, (void *)(uintptr_t)input->data, input->bytes);
    word += value_words(input);
  }
  return entry;
}

static plan_entry **bucket(plan_cache *cache, const plan_entry *entry) {
  uint64_t hash = 0;
  for (size_t i = 0; i < entry->key_words; i++)
    hash = (hash ^ (uint64_t)entry->key[i]) * 0x9E3779B97F4A7C15u + (hash >> 32);
  return &cache->buckets[(hash >> 32) % PLAN_BUCKETS];
}

static void drop(plan_entry *entry) {
  if (--entry->users) return;
  if (entry->plan) ag_plan_release(entry->plan);
  free(entry);
}

static size_t bytes_of(const plan_entry *entry) {
  return (entry->key_words + (entry->plan ? entry->plan->count : 0)) * sizeof(int64_t);
}

static void unlist(plan_cache *cache, plan_entry **link) {
  plan_entry *entry = *link;
  *link = entry->next;
  cache->count--;
  cache->bytes -= bytes_of(entry);
  drop(entry);
}

plan_entry *plan_find(plan_cache *cache, const plan_entry *wanted) {
  plan_entry **link = bucket(cache, wanted);
  os_lock(cache->lock);
  while (*link && ((*link)->key_words != wanted->key_words ||
                   memcmp((*link)->key, wanted->key, wanted->key_words * sizeof *wanted->key)))
    link = &(*link)->next;
  plan_entry *entry = *link;
  if (entry && entry->calls_left && !--entry->calls_left) {
    unlist(cache, link);
    entry = NULL;
  }
  if (entry) entry->users++;
  os_unlock(cache->lock);
  return entry;
}

/* The buckets take turns, each giving up its oldest, so a hit has no list to keep in order. */
static void evict(plan_cache *cache) {
  do cache->victim = (cache->victim + 1) % PLAN_BUCKETS;
  while (!cache->buckets[cache->victim]);
  plan_entry **last = &cache->buckets[cache->victim];
  while ((*last)->next) last = &(*last)->next;
  unlist(cache, last);
}

void plan_clear(plan_cache *cache) {
  while (cache->count) evict(cache);
}

void plan_insert(plan_cache *cache, plan_entry *entry) {
  plan_entry **first = bucket(cache, entry);
  os_lock(cache->lock);
  while (cache->count == MOST_PLANS || cache->bytes > MOST_BYTES) evict(cache);
  cache->count++;
  cache->bytes += bytes_of(entry);
  entry->users++;
  entry->calls_left = entry->plan ? header_of(entry->plan)->lease : 0;
  entry->next = *first;
  *first = entry;
  os_unlock(cache->lock);
}

void plan_release(plan_cache *cache, plan_entry *entry) {
  os_lock(cache->lock);
  drop(entry);
  os_unlock(cache->lock);
}
