// What the runtime says of its devices, its kernels and its errors.
#include <string.h>

#include "null_gpu.h"

// The runtime and the driver give their attributes the same numbers.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return machine.major;
    case cudaDevAttrComputeCapabilityMinor: return machine.minor;
    case cudaDevAttrMultiProcessorCount: return machine.multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return machine.shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return machine.shared_bytes_per_block + 1024;
    // The rest are an H100's, whichever the card is.
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1980000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrHostRegisterSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return true;
    default: return 0;
  }
}

static cudaError_t device_status(int device) {
  if (runtime_status()) return runtime_status();
  return 0 <= device && device < device_count() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = runtime_status() ? 0 : device_count();
  return runtime_status();
}

cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return runtime_status();
}

cudaError_t cudaSetDevice(int device) {
  cudaError_t status = device_status(device);
  if (status == cudaSuccess) current_device = device;
  return status;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = machine.cuda_version;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = device_attribute(attribute);
  return device_status(device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  if (device_status(device)) return device_status(device);
  *properties = (struct cudaDeviceProp){
      .uuid = {{1 + gpu_of_device(device)}},  // nvmlDeviceGetUUID spells out the same one.
      .major = machine.major,
      .minor = machine.minor,
      .totalGlobalMem = machine.memory_bytes,
      .multiProcessorCount = machine.multiprocessors,
      .warpSize = device_attribute(cudaDevAttrWarpSize),
      .l2CacheSize = device_attribute(cudaDevAttrL2CacheSize),
      .maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .unifiedAddressing = true,
  };
  strcpy(properties->name, machine.card_name);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Kernels. Callers size their launches from these answers, and divide by some of them.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  // Every sm_8x card runs the kernels that were compiled for sm_80.
  int architecture = machine.major == 8 ? 80 : 10 * machine.major + machine.minor;
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock),
      .numRegs = 32,
      .ptxVersion = architecture,
      .binaryVersion = architecture,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared_bytes) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int threads, size_t shared_bytes, unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

// Each library with kernels calls this as it is loaded.
void **__cudaRegisterFatBinary(void *binary) {
  static void *module;
  return &module;
}

// Errors, in the real runtime's words.

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorHostMemoryAlreadyRegistered:
      return "part or all of the requested memory range is already mapped";
    case cudaErrorHostMemoryNotRegistered:
      return "pointer does not correspond to a registered memory region";
    case cudaErrorNotPermitted: return "operation not permitted";
    default: return "null GPU error";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
