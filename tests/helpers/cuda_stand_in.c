/* A stand-in for CUDA's driver. As with the real one, a fork cannot use it once its parent has
 * started it. It shows the one GPU that CUDA_VISIBLE_DEVICES names, whose UUID is all zeros. */

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100 };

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
    memset(uuid, 0, 16);
    return SUCCESS;
}

__attribute__((constructor)) static void load(void) {
    if (getenv("CUDA_STAND_IN_STARTS_ON_LOAD"))
        cuInit(0);
}
