/* The allocator: tensors as blocks of a device's regions.
 *
 * A freed block is kept for the next tensor, which is behind its last user in the queue. An address
 * names a block and not a place, so tensors can be moved. That lets the regions stay within
 * SPARE_PERCENT or LEAST_SPARE of the most that has been in use: before they would outgrow that,
 * empty ones go back to the driver and sparse ones are compacted.
 *
 * The heap's lock is taken before the device's. A tensor moves only under both. */
#include <stdlib.h>

#include "queue.h"

enum {
  SPARE_PERCENT = 15,
  LEAST_SPARE = 128 << 20,
  MOVING_ROOM = 64 << 20, /* allowed past the limit for a moment, or a full heap could not be compacted */
  ALIGNMENT = 256,
  /* Small tensors have regions of their own, so that none pins down a large region. */
  SMALL_TENSOR = 1 << 20, SMALL_REGION = 8 << 20,
  MEDIUM_TENSOR = 8 << 20, MEDIUM_REGION = 32 << 20,
  DRIVER_PAGE = 2 << 20,
  SIZE_CLASSES = 128, /* for all sizes that an offset can hold */
  OFFSET_BITS = 40, PAGE_BLOCKS = 1 << 10, PAGES = 1 << 12, /* an address has 62 bits */
};

enum { SMALL, LARGE, UNSHARED }; /* a region's pool */

/* No process has memory here, so code that mistakes an address for a pointer faults at once. */
static const uint64_t ADDRESS_TAG = (uint64_t)1 << 62;

struct block {
  ag_device *device;
  uint64_t address;
  region *region;
  uint64_t start, bytes;
  bool is_live;
  block *before, *after;  /* its neighbours in the region */
  block *previous, *next; /* in a list of free blocks, or of unused records */
};

struct heap {
  os_mutex *lock;
  region *regions;
  block *free[UNSHARED][SIZE_CLASSES], *unused;
  uint64_t reserved, used, most_used; /* of all regions */
  uint64_t tensors, peak;             /* without the unshared ones; a script may reset the peak */
};

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }
static uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

/* ---- Addresses ---- */

/* A page belongs to one device and is never freed. The first page's numbers are the phantoms'. */
static block *pages[PAGES];
static int pages_made = 1;
static os_mutex *pages_lock;

void memory_after_fork(void) {
  if (pages_lock) pages_lock = os_mutex_new();
}

static uint64_t address_of(uint64_t number) { return ADDRESS_TAG | number << OFFSET_BITS; }
static uint64_t number_of(uint64_t address) { return (address ^ ADDRESS_TAG) >> OFFSET_BITS; }

uint64_t phantom_address(int number) { return address_of((uint64_t)number); }

int phantom_number(uint64_t address) { return number_of(address) < PAGE_BLOCKS ? (int)number_of(address) : -1; }

static block *block_at(uint64_t address) {
  const uint64_t number = number_of(address);
  block *page = number / PAGE_BLOCKS < PAGES ? pages[number / PAGE_BLOCKS] : NULL;
  return page && page[number % PAGE_BLOCKS].is_live ? &page[number % PAGE_BLOCKS] : NULL;
}

ag_device *device_of(uint64_t address) {
  const block *found = block_at(address);
  return found ? found->device : NULL;
}

place place_of(ag_device *device, uint64_t address) {
  const block *found = block_at(address);
  if (!found || found->device != device) return (place){NULL, 0};
  return (place){found->region, (size_t)(found->start + (address - found->address))};
}

static void drop_record(heap *h, block *record) {
  record->next = h->unused;
  h->unused = record;
}

/* An allocation takes at most two: one for a new region, and one for what is left of it. */
static bool has_records(ag_device *device) {
  heap *h = device->heap;
  if (h->unused && h->unused->next) return true;
  os_lock(pages_lock);
  block *page = pages_made < PAGES ? calloc(PAGE_BLOCKS, sizeof *page) : NULL;
  for (int i = PAGE_BLOCKS - 1; page && i >= 0; i--) {
    page[i].device = device;
    page[i].address = address_of((uint64_t)pages_made * PAGE_BLOCKS + (uint64_t)i);
    drop_record(h, &page[i]);
  }
  if (page) pages[pages_made++] = page;
  os_unlock(pages_lock);
  return page != NULL;
}

/* ---- Free blocks ---- */

/* Four classes to each power of two. */
static int size_class(uint64_t bytes) {
  int octaves = 0;
  for (bytes /= ALIGNMENT; bytes >= 8; bytes /= 2) octaves++;
  return 4 * octaves + (int)bytes;
}

static block **list_of(heap *h, const block *member) {
  return &h->free[member->region->pool][size_class(member->bytes)];
}

static void list(heap *h, block *added) {
  block **head = list_of(h, added);
  added->previous = NULL;
  added->next = *head;
  if (*head) (*head)->previous = added;
  *head = added;
}

static void unlist(heap *h, block *taken) {
  *(taken->previous ? &taken->previous->next : list_of(h, taken)) = taken->next;
  if (taken->next) taken->next->previous = taken->previous;
}

/* Takes the smallest free block that is large enough off its list. */
static block *best_fit(heap *h, int pool, uint64_t bytes) {
  block *best = NULL;
  for (int k = size_class(bytes); !best && k < SIZE_CLASSES; k++)
    for (block *each = h->free[pool][k]; each && !(best && best->bytes == bytes); each = each->next)
      if (each->bytes >= bytes && (!best || each->bytes < best->bytes)) best = each;
  if (best) unlist(h, best);
  return best;
}

static block *new_block(heap *h, region *within, uint64_t start, uint64_t bytes, block *before, block *after) {
  block *made = h->unused;
  h->unused = made->next;
  made->region = within, made->start = start, made->bytes = bytes;
  made->before = before, made->after = after;
  *(before ? &before->after : &within->first) = made;
  if (after) after->before = made;
  return made;
}

static void split(heap *h, block *whole, uint64_t bytes) {
  if (whole->bytes == bytes) return;
  list(h, new_block(h, whole->region, whole->start + bytes, whole->bytes - bytes, whole, whole->after));
  whole->bytes = bytes;
}

static void absorb_next(heap *h, block *kept) {
  block *gone = kept->after;
  kept->bytes += gone->bytes;
  kept->after = gone->after;
  if (gone->after) gone->after->before = kept;
  drop_record(h, gone);
}

static void coalesce(heap *h, block *freed) {
  if (freed->after && !freed->after->is_live) {
    unlist(h, freed->after);
    absorb_next(h, freed);
  }
  if (freed->before && !freed->before->is_live) {
    freed = freed->before;
    unlist(h, freed);
    absorb_next(h, freed);
  }
  list(h, freed);
}

/* ---- Growing and shrinking ---- */

static region *reserve(ag_device *device, int pool, uint64_t bytes, uint64_t limit) {
  heap *h = device->heap;
  region *made = h->reserved + bytes <= limit ? region_new(device, bytes) : NULL;
  if (!made) return NULL;
  made->pool = pool;
  made->next = h->regions;
  h->regions = made;
  h->reserved += bytes;
  return made;
}

/* Its blocks must all be free. */
static void give_back(ag_device *device, region *old) {
  heap *h = device->heap;
  for (block *each = old->first; each; each = each->after) {
    if (old->pool != UNSHARED) unlist(h, each);
    drop_record(h, each);
  }
  region **link = &h->regions;
  while (*link != old) link = &(*link)->next;
  *link = old->next;
  h->reserved -= old->bytes;
  region_delete(device, old);
}

static void give_back_empty_regions(ag_device *device) {
  for (region *each = device->heap->regions, *next; each; each = next) {
    next = each->next;
    if (!each->used) give_back(device, each);
  }
}

static int copy_tensors(ag_device *device, region *target, region *source) {
  int error = 0;
  size_t end = 0;
  for (const block *each = source->first; each && !error; each = each->after) {
    if (!each->is_live) continue;
    error = copy_within(device, (place){target, end}, (place){source, (size_t)each->start}, each->bytes);
    end += each->bytes;
  }
  return error;
}

static void hand_over_tensors(region *target, region *source) {
  block *last = NULL;
  for (block **link = &source->first, *each; (each = *link);) {
    if (!each->is_live) {
      link = &each->after;
      continue;
    }
    *link = each->after;
    each->region = target, each->start = target->used;
    each->before = last, each->after = NULL;
    *(last ? &last->after : &target->first) = each;
    target->used += each->bytes;
    last = each;
  }
}

/* Moves the tensors of the sparsest region to one that just holds them. A region that is nearly
 * full is not worth the copy. */
static bool compact(ag_device *device, uint64_t limit) {
  region *sparsest = NULL;
  double lowest = 1 - SPARE_PERCENT / 250.0;
  for (region *each = device->heap->regions; each; each = each->next) {
    const double share = (double)each->used / (double)each->bytes;
    if (share < lowest) sparsest = each, lowest = share;
  }
  region *packed = sparsest ? reserve(device, sparsest->pool, sparsest->used, limit + MOVING_ROOM) : NULL;
  if (!packed) return false;
  int error = device_begin(device);
  if (!error) {
    error = copy_tensors(device, packed, sparsest);
    if (!error) hand_over_tensors(packed, sparsest);
    device_end(device, error);
  }
  give_back(device, error ? packed : sparsest);
  return !error;
}

static uint64_t usual_region(int pool, uint64_t bytes) {
  if (pool != LARGE) return pool == SMALL ? SMALL_REGION : bytes;
  return bytes < MEDIUM_TENSOR ? MEDIUM_REGION : round_up(bytes, DRIVER_PAGE);
}

static region *grow(ag_device *device, int pool, uint64_t bytes, uint64_t limit) {
  heap *h = device->heap;
  const uint64_t largest = device->setup.largest_allocation, before = h->reserved;
  const uint64_t use = larger(h->most_used, h->used + bytes), spare = larger(use / 100 * SPARE_PERCENT, LEAST_SPARE);
  uint64_t wanted = smaller(usual_region(pool, bytes), largest);
  region *made = reserve(device, pool, wanted, smaller(limit, use + spare));
  if (made) return made;
  /* Going down to half of the spare room keeps the next allocation from doing all this again. */
  const uint64_t target = smaller(limit, use + spare / 2);
  give_back_empty_regions(device);
  while (h->reserved + bytes > target && compact(device, limit)) continue;
  /* One region in place of those that went can serve all that they did, so a loop settles. */
  if (pool == LARGE) wanted = larger(wanted, bytes + before - h->reserved);
  wanted = smaller(smaller(wanted, largest), target - smaller(target, h->reserved));
  if (wanted > bytes) made = reserve(device, pool, wanted, limit);
  if (made) return made;
  do made = reserve(device, pool, bytes, limit);
  while (!made && compact(device, limit));
  return made;
}

/* ---- Allocating ---- */

heap *heap_new(void) {
  if (!pages_lock) pages_lock = os_mutex_new();
  heap *made = pages_lock ? calloc(1, sizeof *made) : NULL;
  if (made && (made->lock = os_mutex_new())) return made;
  free(made);
  return NULL;
}

static block *find_room(ag_device *device, int pool, uint64_t bytes, uint64_t limit) {
  heap *h = device->heap;
  if (h->used + bytes > limit || !has_records(device)) return NULL;
  block *found = pool == UNSHARED ? NULL : best_fit(h, pool, bytes);
  if (found) return found;
  region *made = grow(device, pool, bytes, limit);
  if (made) return new_block(h, made, 0, made->bytes, NULL, NULL);
  return pool == UNSHARED ? NULL : best_fit(h, pool == SMALL ? LARGE : SMALL, bytes);
}

static uint64_t allocate(ag_device *device, int pool, uint64_t bytes, uint64_t limit) {
  heap *h = device->heap;
  os_lock(h->lock);
  block *found = find_room(device, pool, bytes, limit);
  if (found) {
    split(h, found, bytes);
    found->is_live = true;
    found->region->used += bytes;
    h->most_used = larger(h->most_used, h->used += bytes);
    if (pool != UNSHARED) h->peak = larger(h->peak, h->tensors += bytes);
  }
  os_unlock(h->lock);
  return found ? found->address : 0;
}

static bool is_possible(ag_device *device, uint64_t bytes) {
  return !device_fault(device) && bytes && bytes <= device->setup.largest_allocation && !(bytes >> OFFSET_BITS);
}

uint64_t ag_allocate(ag_device *device, uint64_t bytes) {
  return is_possible(device, bytes) ? allocate(device, UNSHARED, bytes, device->setup.usable_bytes) : 0;
}

uint64_t ag_allocate_tensor(ag_device *device, uint64_t bytes, uint64_t limit) {
  if (!is_possible(device, bytes)) return 0;
  bytes = smaller(round_up(bytes, ALIGNMENT), device->setup.largest_allocation);
  return allocate(device, bytes < SMALL_TENSOR ? SMALL : LARGE, bytes, limit);
}

/* In a forked child, a thread that is gone may hold the lock. */
static heap *locked_heap(ag_device *device) {
  if (!device || device_fault(device) == AG_FORKED) return NULL;
  os_lock(device->heap->lock);
  return device->heap;
}

void ag_release(uint64_t address) {
  block *found = block_at(address);
  heap *h = found ? locked_heap(found->device) : NULL;
  if (!h) return;
  found->is_live = false;
  found->region->used -= found->bytes;
  h->used -= found->bytes;
  if (found->region->pool == UNSHARED) {
    give_back(found->device, found->region);
  } else {
    h->tensors -= found->bytes;
    coalesce(h, found);
  }
  os_unlock(h->lock);
}

ag_memory_use ag_device_memory(ag_device *device) {
  heap *h = locked_heap(device);
  if (!h) return (ag_memory_use){0, 0, 0};
  const ag_memory_use use = {h->tensors, h->peak, h->reserved};
  os_unlock(h->lock);
  return use;
}

void ag_reset_peak(ag_device *device) {
  heap *h = locked_heap(device);
  if (!h) return;
  h->peak = h->tensors;
  os_unlock(h->lock);
}
