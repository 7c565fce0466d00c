// What the files of the null GPU's library share.
//
// The library replaces the CUDA runtime, the driver, cuBLAS, NCCL and NVML. These files define the
// functions whose results a caller reads. build.py generates all the others, which report success
// and do nothing. That includes every kernel launch.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_GPUS 8

#pragma GCC visibility push(hidden)

// machine.c

struct machine {
  char card_name[64];
  int major, minor;  // The compute capability.
  int64_t memory_bytes;
  int64_t context_bytes;  // What each process pays for using a GPU at all.
  int shared_bytes_per_block;
  int multiprocessors;
  int gpu_count;
  int cuda_version;  // The newest that the driver supports, as in 13000 for CUDA 13.0.
  bool keeps_values;
};
extern struct machine machine;

// A "GPU" is an index into the machine's cards. A "device" is an index into those that
// CUDA_VISIBLE_DEVICES shows to this process.
extern __thread int current_device;
int device_count(void);
int gpu_of_device(int device);

// Return the error with which the runtime would refuse to start in this process, if any.
cudaError_t runtime_status(void);

// Return a pointer that is never dereferenced, to stand for a stream, a module or the like.
void *new_handle(void);

// devices.c

int device_attribute(int attribute);

// ledger.c

// Charge this process for memory on a GPU. Return false, and charge nothing, if it does not fit.
// The first charge on a GPU also pays for the process's CUDA context there.
bool ledger_charge(int gpu, int64_t bytes);
void ledger_refund(int gpu, int64_t bytes);
int64_t ledger_free_bytes(int gpu);

// regions.c

enum region_kind {
  UNKNOWN_MEMORY,  // CUDA has not been told of it, so it is ordinary host memory.
  PINNED_MEMORY,
  REGISTERED_MEMORY,
  DEVICE_MEMORY,
  IMPORTED_MEMORY,  // Another process's device memory, opened through an IPC handle.
  VIRTUAL_MEMORY,   // A range of device addresses from cuMemAddressReserve.
};

struct region {
  char *start;
  size_t bytes;
  enum region_kind kind;
  int device;
};

// Map fresh addresses and record them. Return NULL if the host has no addresses left.
void *region_map(size_t bytes, enum region_kind kind);
void region_unmap(struct region region);
// Record, or forget, addresses that someone else has mapped.
void region_add(struct region region);
void region_remove(struct region region);
// Return the region that holds an address, or one of kind UNKNOWN_MEMORY.
struct region region_at(const void *address);
bool is_on_device(struct region region);

#pragma GCC visibility pop
