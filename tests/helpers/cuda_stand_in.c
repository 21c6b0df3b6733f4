/* A stand-in for CUDA's driver. As with the real one, a fork cannot use it once its parent has
 * started it. It shows the one GPU that CUDA_VISIBLE_DEVICES names.
 *
 * A card is broken if the key "cuda" in the NVML stand-in's file of health has a number for it.
 * Synchronizing with that card gives that error. If the number is 1, a kernel's result is wrong. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, WRONG_RESULT = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100 };

static pid_t started_by;

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && strstr(visible, "crashing"))
        abort();
    if (!started_by)
        started_by = getpid();
    if (started_by != getpid())
        return NOT_INITIALIZED;
    return visible && *visible ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return SUCCESS;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return SUCCESS;
}

int cuDeviceGetUuid(char *uuid, int device) {
    const char *digits = getenv("CUDA_VISIBLE_DEVICES") + strlen("GPU-");
    for (int byte = 0; byte < 16; byte++, digits += 2) {
        digits += *digits == '-';
        if (sscanf(digits, "%2hhx", (unsigned char *)uuid + byte) != 1)
            return NO_DEVICE;
    }
    return SUCCESS;
}

static int fault(void) {
    char path[4200], uuid[96], key[32];
    int number, found = SUCCESS;
    snprintf(path, sizeof path, "%s.health", getenv("NVML_STAND_IN_SCENARIO"));
    FILE *file = fopen(path, "r");
    while (file && fscanf(file, "%95s %31s %d", uuid, key, &number) == 3)
        if (!strcmp(uuid, getenv("CUDA_VISIBLE_DEVICES")) && !strcmp(key, "cuda"))
            found = number;
    if (file)
        fclose(file);
    return found;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return SUCCESS; }
int cuCtxSetCurrent(void *context) { return SUCCESS; }
int cuCtxSynchronize(void) { return fault() == WRONG_RESULT ? SUCCESS : fault(); }
int cuModuleLoadData(void **module, const char *code) { return SUCCESS; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return SUCCESS; }

int cuMemAlloc_v2(void **memory, size_t size) {
    *memory = malloc(size);
    return SUCCESS;
}

int cuMemcpyHtoD_v2(void *memory, const void *from, size_t size) {
    memcpy(memory, from, size);
    return SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, const void *memory, size_t size) {
    memcpy(to, memory, size);
    return SUCCESS;
}

/* Every kernel does what the self-test's does: each thread inverts one word. */
int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream,
                   void **parameters, void **extra) {
    unsigned *words = *(unsigned **)parameters[0];
    for (size_t word = fault() == WRONG_RESULT; word < (size_t)blocks * threads; word++)
        words[word] = ~words[word];
    return SUCCESS;
}

__attribute__((constructor)) static void load(void) {
    if (getenv("CUDA_STAND_IN_STARTS_ON_LOAD"))
        cuInit(0);
}
