/* Stands in for libamdhip64, so that Triton's own HIP driver and launcher run without a GPU.
 * It loads nothing and prints each launch as a line of JSON. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* The arguments of the next launches, which the test sets: p for a pointer, and i for an int
 * or a float's bits. */
char argument_kinds[32];

static hipError_t succeed(void) { return hipSuccess; }

static hipError_t properties(hipDeviceProp_t *out, int device) {
  memset(out, 0, sizeof *out);
  strcpy(out->gcnArchName, device ? "gfx942:sramecc+:xnack-" : "gfx1151");
  out->warpSize = device ? 64 : 32;
  out->sharedMemPerBlock = 65536;
  return hipSuccess;
}

/* A module, and then its function, is the machine number in its ELF header's flags. */
static hipError_t load(uintptr_t *module, const unsigned char *elf) {
  *module = elf[48];
  return hipSuccess;
}

static hipError_t find(uintptr_t *function, uintptr_t module) {
  *function = module;
  return hipSuccess;
}

static hipError_t attribute(int *value, hipFunction_attribute which) {
  *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

static hipError_t device_pointer(uintptr_t *out, int which, uintptr_t pointer) {
  *out = pointer;
  return hipSuccess;
}

static hipError_t launch(uintptr_t function, unsigned programs, unsigned y, unsigned z,
                         unsigned threads, unsigned block_y, unsigned block_z, unsigned lds,
                         uintptr_t stream, void **arguments) {
  printf("{\"machine\": %zu, \"programs\": %u, \"threads\": %u, \"stream\": %zu, \"arguments\": [",
         function, programs * y * z, threads * block_y * block_z, stream);
  for (int i = 0; argument_kinds[i]; i++)
    printf("%s%lld", i ? ", " : "",
           argument_kinds[i] == 'p' ? *(long long *)arguments[i] : *(int *)arguments[i]);
  puts("]}");
  fflush(stdout);
  return hipSuccess;
}

hipError_t hipDriverGetVersion(int *version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *function = !strcmp(name, "hipGetDeviceProperties")   ? (void *)properties
              : !strcmp(name, "hipModuleLoadDataEx")    ? (void *)load
              : !strcmp(name, "hipModuleGetFunction")   ? (void *)find
              : !strcmp(name, "hipFuncGetAttribute")    ? (void *)attribute
              : !strcmp(name, "hipPointerGetAttribute") ? (void *)device_pointer
              : !strcmp(name, "hipModuleLaunchKernel")  ? (void *)launch
                                                        : (void *)succeed;
  *status = HIP_GET_PROC_ADDRESS_SUCCESS;
  return hipSuccess;
}
