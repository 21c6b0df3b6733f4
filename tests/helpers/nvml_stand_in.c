/* A stand-in for libnvidia-ml.so.1, with the calls that the probe makes.
 *
 * Each init reads the file that NVML_STAND_IN_SCENARIO names; nvml_stand_in.py writes it. The first
 * line is the fault of init. Each further line is a GPU, or a MIG instance of the GPU before it.
 */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, VERSION_MISMATCH = 18,
    UNKNOWN = 999
};
enum { MOST_GPUS = 16, MIG_SLOTS = 7, MB = 1 << 20 };

typedef struct Device {
    char uuid[96], name[96], fault[32];
    unsigned long long total, used, reserved;
    int utilization, mode, mig, capability;
    struct Device *instances[MIG_SLOTS];
} Device;

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;

static Device devices[MOST_GPUS * (MIG_SLOTS + 1)];
static Device *gpus[MOST_GPUS];
static unsigned gpu_count;

static int suffer(const char *fault) {
    if (!strcmp(fault, "hang")) {
        /* Tells a test which process hangs. */
        char path[4200];
        snprintf(path, sizeof path, "%s.hung", getenv("NVML_STAND_IN_SCENARIO"));
        FILE *file = fopen(path, "a");
        if (file) {
            fprintf(file, "%d\n", (int)getpid());
            fclose(file);
        }
        for (;;) pause();
    }
    if (!strcmp(fault, "crash")) raise(SIGSEGV);
    if (!strcmp(fault, "chatter")) dprintf(STDERR_FILENO, "42\nWARNING: infoROM is corrupted");
    if (!strcmp(fault, "lost")) return GPU_IS_LOST;
    if (!strcmp(fault, "mismatch")) return VERSION_MISMATCH;
    if (!strcmp(fault, "denied")) return NO_PERMISSION;
    if (!strcmp(fault, "unknown")) return UNKNOWN;
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    const char *path = getenv("NVML_STAND_IN_SCENARIO");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return DRIVER_NOT_LOADED;
    char fault[32] = "unknown";
    int slot, header = fscanf(file, "%31s", fault);
    memset(devices, 0, sizeof devices);
    gpu_count = 0;
    for (Device *d = devices; header == 1 && d < devices + sizeof devices / sizeof *d; d++) {
        if (fscanf(file, "%d %95s %31s %llu %llu %llu %d %d %d %d %95[^\n]", &slot, d->uuid, d->fault,
                   &d->total, &d->used, &d->reserved, &d->utilization, &d->mode, &d->mig,
                   &d->capability, d->name) != 11)
            break;
        if (slot < 0 && gpu_count < MOST_GPUS) gpus[gpu_count++] = d;
        if (slot >= 0 && slot < MIG_SLOTS && gpu_count) gpus[gpu_count - 1]->instances[slot] = d;
    }
    fclose(file);
    return suffer(fault);
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "550.54.15");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    *device = gpus[index];
    return suffer(gpus[index]->fault);
}

int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", device->uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", device->name);
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(Device *device, int *mode) {
    *mode = device->mode;
    /* A late fault comes after the GPU has told its UUID. */
    return strncmp(device->fault, "late-", 5) ? SUCCESS : suffer(device->fault + 5);
}

int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    *major = device->capability;
    *minor = 0;
    return device->capability ? SUCCESS : FUNCTION_NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    unsigned long long used = device->used + device->reserved;
    *memory = (Memory){device->total * MB, (device->total - used) * MB, used * MB};
    return device->total ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    if (!strcmp(device->fault, "old-driver")) return FUNCTION_NOT_FOUND;
    memory->total = device->total * MB;
    memory->reserved = device->reserved * MB;
    memory->used = device->used * MB;
    memory->free = memory->total - memory->reserved - memory->used;
    return device->total ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    rates[0] = rates[1] = (unsigned)device->utilization;
    if (!strcmp(device->fault, "wsl")) return UNKNOWN;
    return device->utilization < 0 || device->mig ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = (unsigned)device->mig;
    return device->mig ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    *count = device->mig ? MIG_SLOTS : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned slot, Device **instance) {
    if (slot >= MIG_SLOTS) return INVALID_ARGUMENT;
    *instance = device->instances[slot];
    return *instance ? suffer((*instance)->fault) : NOT_FOUND;
}
