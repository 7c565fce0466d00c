// The machine that the environment describes, and which of its GPUs this process may see.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "null_gpu.h"

struct machine machine;
__thread int current_device;

static int visible_gpus[MAX_GPUS];
static int visible_count;
static pid_t visible_read_by;

static long setting(const char *variable) {
  const char *text = getenv(variable);
  return text ? atol(text) : 0;
}

__attribute__((constructor)) static void read_machine(void) {
  const char *name = getenv("NULL_GPU_NAME");
  snprintf(machine.card_name, sizeof machine.card_name, "%s", name ? name : "");
  machine.major = setting("NULL_GPU_CAPABILITY") / 10;
  machine.minor = setting("NULL_GPU_CAPABILITY") % 10;
  machine.memory_bytes = setting("NULL_GPU_MEMORY_BYTES");
  machine.context_bytes = setting("NULL_GPU_CONTEXT_BYTES");
  machine.shared_bytes_per_block = setting("NULL_GPU_SHARED_BYTES");
  machine.multiprocessors = setting("NULL_GPU_MULTIPROCESSORS");
  machine.gpu_count = setting("NULL_GPU_COUNT");
  machine.cuda_version = setting("NULL_GPU_CUDA_VERSION");
  machine.keeps_values = setting("NULL_GPU_KEEP_VALUES");
}

// Like the real driver, this reads CUDA_VISIBLE_DEVICES at a process's first call and never again,
// and it ignores every entry from the first invalid one on.
static void read_visible_gpus(void) {
  if (visible_read_by == getpid()) return;
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  if (!entry) entry = "0,1,2,3,4,5,6,7";
  int count = 0;
  while (count < machine.gpu_count) {
    char *end;
    long gpu = strtol(entry, &end, 10);
    if (end == entry || gpu < 0 || gpu >= machine.gpu_count) break;
    visible_gpus[count++] = gpu;
    entry = end + (*end == ',');
  }
  visible_count = count;
  visible_read_by = getpid();
}

int device_count(void) {
  read_visible_gpus();
  return visible_count;
}

int gpu_of_device(int device) {
  read_visible_gpus();
  return visible_gpus[device];
}

cudaError_t runtime_status(void) {
  if (machine.cuda_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return device_count() ? cudaSuccess : cudaErrorNoDevice;
}

void *new_handle(void) {
  static uintptr_t last = 4096;
  return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}
