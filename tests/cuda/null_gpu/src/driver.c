// The driver API, through which Triton and Inductor load and launch their kernels.
#include <dlfcn.h>

#include "null_gpu.h"

#define THE_CONTEXT ((CUcontext)64)

// An old driver works by itself. It is the newer runtime that refuses to start on it.
CUresult cuInit(unsigned flags) { return device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int *version) {
  *version = machine.cuda_version;
  return CUDA_SUCCESS;
}

// The driver and the runtime give the same numbers to the errors that this library returns.
CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

// Devices and contexts.

CUresult cuDeviceGetCount(int *count) {
  *count = device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return cuCtxGetCurrent(context);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = THE_CONTEXT;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current_device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  *value = 1 << 30;
  return CUDA_SUCCESS;
}

// Kernels.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = new_handle();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count,
                            CUjit_option *options, void **option_values) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
  *kernel = new_handle();
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  struct cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, kernel);
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = attributes.maxThreadsPerBlock;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = attributes.numRegs;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads,
                                                     size_t shared_bytes) {
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction kernel,
                                      const CUlaunchConfig *config) {
  *clusters = 2;
  return CUDA_SUCCESS;
}

// A launcher asks this for the device address of each argument, so a CPU tensor fails here.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (region_at((void *)address).kind == UNKNOWN_MEMORY) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

// Functions that are looked up by name.

static CUresult do_nothing(void) { return CUDA_SUCCESS; }

static void *function_named(const char *name) {
  void *function = dlsym(RTLD_DEFAULT, name);
  return function ? function : do_nothing;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  *function = function_named(name);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = function_named(name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
