// The ranges of addresses that CUDA knows of in this process.
//
// Device memory is host memory that is mapped and never touched, so it takes no physical pages.
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "null_gpu.h"

// This gap after each mapping keeps the end of one region from being the start of the next.
#define GAP_BYTES 4096

static struct region *regions;
static size_t region_count, region_capacity;
static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;

void region_add(struct region region) {
  pthread_mutex_lock(&regions_lock);
  if (region_count == region_capacity) {
    region_capacity = 2 * region_capacity + 256;
    regions = realloc(regions, region_capacity * sizeof *regions);
    if (!regions) abort();
  }
  regions[region_count++] = region;
  pthread_mutex_unlock(&regions_lock);
}

void region_remove(struct region region) {
  pthread_mutex_lock(&regions_lock);
  for (size_t index = 0; index < region_count; index++) {
    if (regions[index].start == region.start) {
      regions[index] = regions[--region_count];
      break;
    }
  }
  pthread_mutex_unlock(&regions_lock);
}

struct region region_at(const void *address) {
  const char *byte = address;
  struct region found = {.kind = UNKNOWN_MEMORY};
  pthread_mutex_lock(&regions_lock);
  for (size_t index = 0; index < region_count; index++) {
    if (regions[index].start <= byte && byte < regions[index].start + regions[index].bytes) {
      found = regions[index];
      break;
    }
  }
  pthread_mutex_unlock(&regions_lock);
  return found;
}

void *region_map(size_t bytes, enum region_kind kind) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, bytes + GAP_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return NULL;
  madvise(start, bytes, MADV_NOHUGEPAGE);  // Otherwise writing one byte would cost 2 MiB.
  region_add((struct region){start, bytes, kind, current_device});
  return start;
}

void region_unmap(struct region region) {
  region_remove(region);
  munmap(region.start, region.bytes + GAP_BYTES);
}

bool is_on_device(struct region region) {
  return region.kind == DEVICE_MEMORY || region.kind == IMPORTED_MEMORY ||
         region.kind == VIRTUAL_MEMORY;
}
