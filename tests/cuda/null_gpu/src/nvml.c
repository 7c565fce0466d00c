// NVML, by which torch counts GPUs and vLLM finds its platform without starting CUDA.
//
// It sees every GPU, whatever CUDA_VISIBLE_DEVICES says. Its handle for a GPU is the GPU's index
// plus one, so that no handle is null.
#include <stdio.h>

#include "null_gpu.h"

enum { NVML_SUCCESS = 0, NVML_ERROR_INVALID_ARGUMENT = 2 };

struct nvml_memory {
  uint64_t total_bytes, free_bytes, used_bytes;
};

int nvmlSystemGetCudaDriverVersion(int *version) {
  *version = machine.cuda_version;
  return NVML_SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  return nvmlSystemGetCudaDriverVersion(version);
}

int nvmlSystemGetDriverVersion(char *version, unsigned capacity) {
  snprintf(version, capacity, "%s", machine.cuda_version < 13000 ? "570.86.15" : "580.65.06");
  return NVML_SUCCESS;
}

int nvmlDeviceGetCount_v2(int *count) {
  *count = machine.gpu_count;
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(int gpu, intptr_t *handle) {
  *handle = gpu + 1;
  return gpu < machine.gpu_count ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

int nvmlDeviceGetName(intptr_t handle, char *name, unsigned capacity) {
  snprintf(name, capacity, "%s", machine.card_name);
  return NVML_SUCCESS;
}

int nvmlDeviceGetUUID(intptr_t handle, char *uuid, unsigned capacity) {
  snprintf(uuid, capacity, "GPU-%02lx000000-0000-0000-0000-000000000000", handle);
  return NVML_SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
  *major = machine.major;
  *minor = machine.minor;
  return NVML_SUCCESS;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, struct nvml_memory *memory) {
  memory->total_bytes = machine.memory_bytes;
  memory->free_bytes = ledger_free_bytes(handle - 1);
  memory->used_bytes = memory->total_bytes - memory->free_bytes;
  return NVML_SUCCESS;
}

// Torch lists these processes in its out-of-memory error. A container shows it none.
int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned *count) {
  *count = 0;
  return NVML_SUCCESS;
}

const char *nvmlErrorString(int error) { return "null NVML error"; }
