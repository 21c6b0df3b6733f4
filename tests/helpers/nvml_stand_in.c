/* A stand-in for libnvidia-ml.so.1, with the calls that madgpu makes.
 *
 * Each init reads the file that NVML_STAND_IN_SCENARIO names; nvml_stand_in.py writes it. The first
 * line is the fault of init. Each further line is a GPU, or a MIG instance of the GPU before it.
 * The cards' health and their events are in two more files, which are read at every call.
 *
 * With NVML_HEADER defined as the path of NVIDIA's nvml.h, the compiler checks every function and
 * constant here against that header.
 */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef NVML_HEADER
#include NVML_HEADER
#define CONSTANT(name, value, theirs) enum { name = value }; _Static_assert(value == theirs, #name)
typedef nvmlMemory_t Memory;
typedef nvmlMemory_v2_t MemoryV2;
typedef nvmlUtilization_t Utilization;
typedef nvmlEventData_t Event;
typedef nvmlProcessInfo_t Process;
#else
#define CONSTANT(name, value, theirs) enum { name = value }
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct {
    struct nvmlDevice_st *device;
    unsigned long long eventType, eventData;
    unsigned gpuInstanceId, computeInstanceId;
} Event;
typedef struct {
    unsigned pid;
    unsigned long long usedGpuMemory;
    unsigned gpuInstanceId, computeInstanceId;
} Process;
#endif

CONSTANT(SUCCESS, 0, NVML_SUCCESS);
CONSTANT(INVALID_ARGUMENT, 2, NVML_ERROR_INVALID_ARGUMENT);
CONSTANT(NOT_SUPPORTED, 3, NVML_ERROR_NOT_SUPPORTED);
CONSTANT(NO_PERMISSION, 4, NVML_ERROR_NO_PERMISSION);
CONSTANT(NOT_FOUND, 6, NVML_ERROR_NOT_FOUND);
CONSTANT(INSUFFICIENT_SIZE, 7, NVML_ERROR_INSUFFICIENT_SIZE);
CONSTANT(DRIVER_NOT_LOADED, 9, NVML_ERROR_DRIVER_NOT_LOADED);
CONSTANT(TIMEOUT, 10, NVML_ERROR_TIMEOUT);
CONSTANT(FUNCTION_NOT_FOUND, 13, NVML_ERROR_FUNCTION_NOT_FOUND);
CONSTANT(GPU_IS_LOST, 15, NVML_ERROR_GPU_IS_LOST);
CONSTANT(VERSION_MISMATCH, 18, NVML_ERROR_LIB_RM_VERSION_MISMATCH);
CONSTANT(UNKNOWN, 999, NVML_ERROR_UNKNOWN);
CONSTANT(UNCORRECTED, 1, NVML_MEMORY_ERROR_TYPE_UNCORRECTED);
CONSTANT(VOLATILE_ECC, 0, NVML_VOLATILE_ECC);
CONSTANT(TEMPERATURE_GPU, 0, NVML_TEMPERATURE_GPU);
CONSTANT(XID_CRITICAL_ERROR, 8, nvmlEventTypeXidCriticalError);
enum { MOST_GPUS = 16, MIG_SLOTS = 7, MB = 1 << 20 };

typedef struct nvmlDevice_st {
    char uuid[96], name[96], fault[32];
    unsigned long long total, used, reserved;
    int utilization, mode, mig, capability;
    struct nvmlDevice_st *instances[MIG_SLOTS];
} Device;

typedef struct nvmlEventSet_st {
    Device *device;
    FILE *events;
} EventSet;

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

unsigned nvmlInitWithFlags(unsigned flags) {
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

unsigned nvmlShutdown(void) { return SUCCESS; }

unsigned nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "550.54.15");
    return SUCCESS;
}

unsigned nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return SUCCESS;
}

unsigned nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    *device = gpus[index];
    return suffer(gpus[index]->fault);
}

unsigned nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    for (unsigned index = 0; index < gpu_count; index++) {
        *device = gpus[index];
        if (!strcmp(uuid, gpus[index]->uuid)) return SUCCESS;
    }
    return NOT_FOUND;
}

unsigned nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", device->uuid);
    return SUCCESS;
}

unsigned nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", device->name);
    return SUCCESS;
}

unsigned nvmlDeviceGetComputeMode(Device *device, unsigned *mode) {
    *mode = device->mode;
    /* A late fault comes after the GPU has told its UUID. */
    return strncmp(device->fault, "late-", 5) ? SUCCESS : suffer(device->fault + 5);
}

unsigned nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    *major = device->capability;
    *minor = 0;
    return device->capability ? SUCCESS : FUNCTION_NOT_FOUND;
}

unsigned nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    unsigned long long used = device->used + device->reserved;
    *memory = (Memory){device->total * MB, (device->total - used) * MB, used * MB};
    return device->total ? SUCCESS : NOT_SUPPORTED;
}

unsigned nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    if (!strcmp(device->fault, "old-driver")) return FUNCTION_NOT_FOUND;
    memory->total = device->total * MB;
    memory->reserved = device->reserved * MB;
    memory->used = device->used * MB;
    memory->free = memory->total - memory->reserved - memory->used;
    return device->total ? SUCCESS : NOT_SUPPORTED;
}

unsigned nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
    rates->gpu = rates->memory = (unsigned)device->utilization;
    if (!strcmp(device->fault, "wsl")) return UNKNOWN;
    return device->utilization < 0 || device->mig ? NOT_SUPPORTED : SUCCESS;
}

unsigned nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = (unsigned)device->mig;
    return device->mig ? SUCCESS : NOT_SUPPORTED;
}

unsigned nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    *count = device->mig ? MIG_SLOTS : 0;
    return SUCCESS;
}

unsigned nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned slot, Device **instance) {
    if (slot >= MIG_SLOTS) return INVALID_ARGUMENT;
    *instance = device->instances[slot];
    return *instance ? suffer((*instance)->fault) : NOT_FOUND;
}

static FILE *open_beside_scenario(const char *suffix) {
    char path[4200];
    snprintf(path, sizeof path, "%s.%s", getenv("NVML_STAND_IN_SCENARIO"), suffix);
    return fopen(path, "r");
}

/* Looks a value up in the file of health, whose lines have a UUID, a key and a number. */
static unsigned look_up(Device *device, const char *wanted, unsigned *value) {
    char uuid[96], key[32];
    unsigned number, status = NOT_SUPPORTED;
    FILE *file = open_beside_scenario("health");
    while (file && status != GPU_IS_LOST && fscanf(file, "%95s %31s %u", uuid, key, &number) == 3) {
        if (strcmp(uuid, device->uuid)) continue;
        if (!strcmp(key, "lost")) status = GPU_IS_LOST;
        if (!strcmp(key, "unreadable")) status = UNKNOWN;
        if (!strcmp(key, wanted)) *value = number, status = SUCCESS;
    }
    if (file) fclose(file);
    return status;
}

static unsigned look_up_wide(Device *device, const char *wanted, unsigned long long *value) {
    unsigned narrow = 0, status = look_up(device, wanted, &narrow);
    *value = narrow;
    return status;
}

/* The card has one process, whose id and megabytes are in the file of health. */
unsigned nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *listed) {
    Process process = {0};
    unsigned room = *count;
    *count = look_up(device, "process", &process.pid) == SUCCESS;
    if (room < *count) return INSUFFICIENT_SIZE;
    look_up_wide(device, "process_mb", &process.usedGpuMemory);
    process.usedGpuMemory *= MB;
    if (*count) *listed = process;
    return SUCCESS;
}

unsigned nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *celsius) {
    return sensor == TEMPERATURE_GPU ? look_up(device, "temperature", celsius) : INVALID_ARGUMENT;
}

unsigned nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    return look_up(device, "milliwatts", milliwatts);
}

unsigned nvmlDeviceGetCurrentClocksEventReasons(Device *device, unsigned long long *reasons) {
    return look_up_wide(device, "clock_reasons", reasons);
}

unsigned nvmlDeviceGetTotalEccErrors(Device *device, unsigned kind, unsigned counter,
                                     unsigned long long *count) {
    const char *uncorrected = counter == VOLATILE_ECC ? "uncorrected" : "ever_uncorrected";
    return look_up_wide(device, kind == UNCORRECTED ? uncorrected : "corrected", count);
}

unsigned nvmlDeviceGetRemappedRows(Device *device, unsigned *corrected, unsigned *uncorrected,
                                   unsigned *pending, unsigned *failed) {
    *corrected = *pending = *failed = 0;
    look_up(device, "remap_pending", pending);
    look_up(device, "remap_failed", failed);
    return look_up(device, "remapped_rows", uncorrected);
}

unsigned nvmlDeviceGetRetiredPagesPendingStatus(Device *device, unsigned *pending) {
    return look_up(device, "retirement_pending", pending);
}

unsigned nvmlEventSetCreate(EventSet **set) {
    *set = calloc(1, sizeof **set);
    return SUCCESS;
}

/* The file of events has a UUID and an Xid on each line. As in NVML, a set gets only the events that
 * come after its registration, which a line in the file "watched" announces to the test. */
unsigned nvmlDeviceRegisterEvents(Device *device, unsigned long long types, EventSet *set) {
    if (types != XID_CRITICAL_ERROR || !(set->events = open_beside_scenario("events")))
        return NOT_SUPPORTED;
    set->device = device;
    fseek(set->events, 0, SEEK_END);
    char path[4200];
    snprintf(path, sizeof path, "%s.watched", getenv("NVML_STAND_IN_SCENARIO"));
    FILE *watched = fopen(path, "a");
    if (!watched) return UNKNOWN;
    fprintf(watched, "%s\n", device->uuid);
    fclose(watched);
    return SUCCESS;
}

unsigned nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    (void)milliseconds;
    char uuid[96];
    unsigned xid;
    if (!set->events) return TIMEOUT;
    clearerr(set->events);
    while (fscanf(set->events, "%95s %u", uuid, &xid) == 2) {
        if (strcmp(uuid, set->device->uuid)) continue;
        *event = (Event){set->device, XID_CRITICAL_ERROR, xid, 0xFFFFFFFF, 0xFFFFFFFF};
        return SUCCESS;
    }
    return TIMEOUT;
}
