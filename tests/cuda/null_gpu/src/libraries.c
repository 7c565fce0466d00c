// cuBLAS and NCCL. Neither computes anything, and no collective waits for another rank.
//
// Both return 0 for success. A function here declares only the leading parameters that it uses,
// which the C calling convention allows.
#include <string.h>

#include "null_gpu.h"

#define NCCL_UNIQUE_ID_BYTES 128

static int create(void **handle) {
  *handle = new_handle();
  return 0;
}

int cublasCreate_v2(void **handle) { return create(handle); }
int cublasLtCreate(void **handle) { return create(handle); }
int cublasLtMatmulDescCreate(void **description) { return create(description); }
int cublasLtMatrixLayoutCreate(void **layout) { return create(layout); }
int cublasLtMatmulPreferenceCreate(void **preference) { return create(preference); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted_count, void *algorithms,
                                   int *found_count) {
  *found_count = 1;
  return 0;
}

int ncclCommInitRank(void **communicator) { return create(communicator); }
int ncclCommInitRankConfig(void **communicator) { return create(communicator); }
int ncclCommSplit(void *parent, int color, int key, void **child) { return create(child); }

int ncclGetVersion(int *version) {
  *version = 22907;  // This means 2.29.7.
  return 0;
}

int ncclGetUniqueId(char *id) {
  memset(id, 7, NCCL_UNIQUE_ID_BYTES);
  return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
  *error = 0;
  return 0;
}

const char *ncclGetErrorString(int error) { return "null NCCL error"; }
const char *ncclGetLastError(void *communicator) { return ""; }
