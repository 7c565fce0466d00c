// The runtime's memory: on the device, pinned on the host, and shared between processes.
#include <string.h>

#include "null_gpu.h"

// A copy to the host that is at least this large leaves its target alone. Filling it would only
// take the host's memory, since no caller makes a decision from the values of so large a tensor.
#define LARGE_COPY_BYTES (1 << 20)

cudaError_t cudaMalloc(void **address, size_t bytes) {
  if (runtime_status()) return runtime_status();
  int gpu = gpu_of_device(current_device);
  if (!ledger_charge(gpu, bytes)) return cudaErrorMemoryAllocation;
  *address = region_map(bytes, DEVICE_MEMORY);
  if (*address) return cudaSuccess;
  ledger_refund(gpu, bytes);
  return cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *address) {
  struct region region = region_at(address);
  if (region.kind == DEVICE_MEMORY) {
    ledger_refund(gpu_of_device(region.device), region.bytes);
    region_unmap(region);
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  if (runtime_status()) return runtime_status();
  int gpu = gpu_of_device(current_device);
  if (!ledger_charge(gpu, 0)) return cudaErrorMemoryAllocation;  // Even asking takes a context.
  *free_bytes = ledger_free_bytes(gpu);
  *total_bytes = machine.memory_bytes;
  return cudaSuccess;
}

static cudaError_t unmap_if(enum region_kind kind, void *address) {
  struct region region = region_at(address);
  if (region.kind == kind) region_unmap(region);
  return cudaSuccess;
}

// Pinned memory.

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  *address = region_map(bytes, PINNED_MEMORY);
  return *address ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaMallocHost(void **address, size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *address) { return unmap_if(PINNED_MEMORY, address); }

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
  if (!address || !bytes) return cudaErrorInvalidValue;
  const char *last_byte = (char *)address + bytes - 1;
  if (region_at(address).kind != UNKNOWN_MEMORY || region_at(last_byte).kind != UNKNOWN_MEMORY)
    return cudaErrorHostMemoryAlreadyRegistered;
  region_add((struct region){address, bytes, REGISTERED_MEMORY, current_device});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *address) {
  struct region region = region_at(address);
  if (region.kind != REGISTERED_MEMORY || region.start != address)
    return cudaErrorHostMemoryNotRegistered;
  region_remove(region);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *address) {
  struct region region = region_at(address);
  attributes->type = is_on_device(region) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  if (region.kind == UNKNOWN_MEMORY) attributes->type = cudaMemoryTypeUnregistered;
  attributes->device = region.device;
  attributes->devicePointer = attributes->hostPointer = (void *)address;
  return cudaSuccess;
}

// Copies. Nothing is written to the device, and whatever is read from it is zero, unless the
// machine keeps values for Triton's interpreter to compute with.

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  if (machine.keeps_values)
    memmove(target, source, bytes);
  else if (bytes < LARGE_COPY_BYTES && !is_on_device(region_at(target)))
    memset(target, 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(target, source, bytes, kind);
}

// IPC. A handle carries the size of an allocation, and the process that opens it maps as many
// addresses of its own. Only the process that allocated the memory is charged for it.

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
  struct region region = region_at(address);
  if (region.kind != DEVICE_MEMORY) return cudaErrorInvalidValue;
  memset(handle, 0, sizeof *handle);
  memcpy(handle, &region, sizeof region);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
  struct region exported;
  memcpy(&exported, &handle, sizeof exported);
  *address = region_map(exported.bytes, IMPORTED_MEMORY);
  return *address ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaIpcCloseMemHandle(void *address) { return unmap_if(IMPORTED_MEMORY, address); }
