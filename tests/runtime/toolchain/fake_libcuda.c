/* Enough of the CUDA driver for Triton's real launcher to run. It records the last launch and executes nothing. */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

uint64_t modules_loaded, launch_config[6], launch_arguments[8];
int argument_sizes[8];

CUresult cuGetErrorString(CUresult error, const char **text) { *text = "fake"; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = number; return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return strcmp(name, "kernel") ? CUDA_ERROR_NOT_FOUND : 0;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)++modules_loaded;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) { *value = 1024; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 49152;
  return 0;
}
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)data = pointer;
  return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  uint64_t seen[] = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                     (uint64_t)config->hStream, (uint64_t)function};
  memcpy(launch_config, seen, sizeof seen);
  for (int i = 0; i < 8; i++) memcpy(&launch_arguments[i], arguments[i], argument_sizes[i]);
  return 0;
}
