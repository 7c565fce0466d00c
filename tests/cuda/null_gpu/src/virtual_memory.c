// The driver's virtual memory calls, on which torch builds its expandable segments.
//
// Addresses are reserved at no cost. Physical memory is created in pieces, which are what the
// ledger counts. Mapping a piece to its addresses needs no work here, so cuMemMap is generated.
#include <stdlib.h>

#include "null_gpu.h"

#define GRANULARITY_BYTES (2 << 20)

struct physical_memory {
  int gpu;
  size_t bytes;
};

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = GRANULARITY_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment,
                             CUdeviceptr wanted_address, unsigned long long flags) {
  *address = (CUdeviceptr)region_map(bytes, VIRTUAL_MEMORY);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  struct region region = region_at((void *)address);
  if (region.kind != VIRTUAL_MEMORY) return CUDA_ERROR_INVALID_VALUE;
  region_unmap(region);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  // Fabric handles need a multi-node NVLink domain. Torch tries one, and falls back if it fails.
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
  int gpu = gpu_of_device(properties->location.id);
  if (!ledger_charge(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  struct physical_memory *memory = malloc(sizeof *memory);
  if (!memory) abort();
  *memory = (struct physical_memory){gpu, bytes};
  *handle = (CUmemGenericAllocationHandle)memory;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  struct physical_memory *memory = (struct physical_memory *)handle;
  ledger_refund(memory->gpu, memory->bytes);
  free(memory);
  return CUDA_SUCCESS;
}

// Torch shares this memory as a file descriptor, which the receiver takes with pidfd_getfd. A
// container without ptrace rights forbids that. There only the receiver fails; here both sides do,
// so that a test needs just one process to see it.

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return CUDA_ERROR_NOT_PERMITTED;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
  return CUDA_ERROR_NOT_PERMITTED;
}
