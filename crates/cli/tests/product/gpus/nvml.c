/* Stands in for NVML. All that it says comes from files in the folder that NVML_FOLDER names, which it reads at each call:
 *
 *   gpus        MIB MINOR CPU PEER INSTANCES NAME   one line for each GPU; PEER has NVLinks to it, and -1 is none
 *   state       GPU WORD                            lost, reset, unknown, mig, remap, ecc or recover
 *   events      GPU XID                             lines are only ever added
 *   load        GPU PERCENT
 *   processes   GPU PID MIB
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A test compiles this file again with NVIDIA's header in place of these, and expects the same code. */
#ifndef NVML_API_VERSION
typedef enum {
    NVML_SUCCESS = 0,
    NVML_ERROR_NOT_SUPPORTED = 3,
    NVML_ERROR_NOT_FOUND = 6,
    NVML_ERROR_INSUFFICIENT_SIZE = 7,
    NVML_ERROR_TIMEOUT = 10,
    NVML_ERROR_GPU_IS_LOST = 15,
    NVML_ERROR_RESET_REQUIRED = 16,
    NVML_ERROR_UNKNOWN = 999,
} nvmlReturn_t;
typedef enum { NVML_TOPOLOGY_SINGLE = 10, NVML_TOPOLOGY_SYSTEM = 50 } nvmlGpuTopologyLevel_t;
typedef enum { NVML_FEATURE_DISABLED, NVML_FEATURE_ENABLED } nvmlEnableState_t;
typedef enum { NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1 } nvmlMemoryErrorType_t;
typedef enum { NVML_VOLATILE_ECC = 0 } nvmlEccCounterType_t;
typedef enum { NVML_VALUE_TYPE_UNSIGNED_INT = 1 } nvmlValueType_t;
#define nvmlEventTypeXidCriticalError 8LL
#define NVML_FI_DEV_GET_GPU_RECOVERY_ACTION 230
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct nvmlEventSet_st *nvmlEventSet_t;
typedef struct { unsigned gpu, memory; } nvmlUtilization_t;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } nvmlMemory_v2_t;
typedef struct { unsigned pid; unsigned long long usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; } nvmlProcessInfo_t;
typedef struct { char old_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; } nvmlPciInfo_t;
typedef struct { nvmlDevice_t device; unsigned long long eventType, eventData; unsigned instances[2]; } nvmlEventData_t;
typedef struct {
    unsigned fieldId, scopeId;
    long long times[2];
    nvmlValueType_t valueType;
    nvmlReturn_t nvmlReturn;
    union { unsigned uiVal; double widest; } value;
} nvmlFieldValue_t;
#endif

/* A handle is one more than the GPU's index, plus 256 times one more than the instance's. */
static unsigned index_of(nvmlDevice_t device) { return (size_t)device % 256 - 1; }
static unsigned instance_of(nvmlDevice_t device) { return (size_t)device / 256; }

static FILE *open_file(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_FOLDER") ? getenv("NVML_FOLDER") : "/dev/null", name);
    FILE *file = fopen(path, "re");
    return file ? file : fopen("/dev/null", "re");
}

struct gpu {
    unsigned mib, minor, cpu, instances;
    int peer;
    char name[64];
};

/* Returns how many GPUs there are, up to and with this one. */
static unsigned read_gpu(unsigned index, struct gpu *it) {
    unsigned count = 0;
    FILE *file = open_file("gpus");
    while (count <= index && fscanf(file, "%u %u %u %d %u %63[^\n]", &it->mib, &it->minor, &it->cpu, &it->peer, &it->instances, it->name) == 6)
        count++;
    fclose(file);
    return count;
}

static struct gpu gpu(nvmlDevice_t device) {
    struct gpu it = {0};
    read_gpu(index_of(device), &it);
    return it;
}

static int is(nvmlDevice_t device, const char *state) {
    unsigned index, found = 0;
    char word[16];
    FILE *file = open_file("state");
    while (fscanf(file, "%u %15s", &index, word) == 2) found |= index == index_of(device) && !strcmp(word, state);
    fclose(file);
    return found;
}

static nvmlReturn_t answer(nvmlDevice_t device) {
    if (is(device, "lost")) return NVML_ERROR_GPU_IS_LOST;
    if (is(device, "unknown")) return NVML_ERROR_UNKNOWN;
    return is(device, "reset") ? NVML_ERROR_RESET_REQUIRED : NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "550.54.15") < 0; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { *count = read_gpu(~0u, &(struct gpu){0}); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) { *index = index_of(device); return answer(device); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) { *minor = gpu(device).minor; return answer(device); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    *device = (nvmlDevice_t)(size_t)(index + 1);
    return is(*device, "lost") ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned size) {
    struct gpu it = gpu(device);
    snprintf(text, size, "%s%s", it.name, instance_of(device) > 1 ? " MIG 1g.10gb" : instance_of(device) ? " MIG 3g.40gb" : "");
    return answer(device);
}

/* A card keeps its UUID, as it does its minor number here, when others come and go. */
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned size) {
    snprintf(text, size, instance_of(device) ? "MIG-%u-%u" : "GPU-%u", gpu(device).minor, instance_of(device));
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    memory->total = (unsigned long long)gpu(device).mib << 20;
    memory->used = (index_of(device) + 1ull) << 30;
    memory->free = memory->total - memory->used;
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    unsigned index, percent;
    FILE *file = open_file("load");
    rates->gpu = rates->memory = 0;
    while (fscanf(file, "%u %u", &index, &percent) == 2) {
        if (index == index_of(device)) rates->gpu = percent;
    }
    fclose(file);
    return gpu(device).instances ? NVML_ERROR_NOT_SUPPORTED : answer(device);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *processes) {
    unsigned room = *count, index, pid, mib;
    FILE *file = open_file("processes");
    for (*count = 0; fscanf(file, "%u %u %u", &index, &pid, &mib) == 3;) {
        if (index == index_of(device) && (*count)++ < room)
            processes[*count - 1] = (nvmlProcessInfo_t){pid, (unsigned long long)mib << 20, ~0u, ~0u};
    }
    fclose(file);
    return answer(device) ? answer(device) : *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

/* MIG. */

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *now, unsigned *next) {
    *now = *next = gpu(device).instances || is(device, "mig");
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) { *count = 7; return answer(device); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) { *id = instance_of(device) + 6; return answer(device); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) { *id = 0; return answer(device); }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *instance) {
    *instance = (nvmlDevice_t)((size_t)device + 256 * (index + 1));
    return index < gpu(device).instances ? answer(device) : NVML_ERROR_NOT_FOUND;
}

/* Topology. */

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = 16 + index_of(device)};
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long *cpus) {
    memset(cpus, 0, words * sizeof *cpus);
    cpus[0] = 1ul << gpu(device).cpu;
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t one, nvmlDevice_t other, nvmlGpuTopologyLevel_t *level) {
    *level = gpu(one).cpu == gpu(other).cpu ? NVML_TOPOLOGY_SINGLE : NVML_TOPOLOGY_SYSTEM;
    return answer(one);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *state) {
    *state = link < 4 ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return gpu(device).peer < 0 ? NVML_ERROR_NOT_SUPPORTED : answer(device);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = 16 + gpu(device).peer};
    return link < 4 ? answer(device) : NVML_ERROR_NOT_SUPPORTED;
}

/* Health. */

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *is_pending, unsigned *has_failed) {
    *corrected = *uncorrected = 1;
    *is_pending = is(device, "remap");
    *has_failed = 0;
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t counter, unsigned long long *errors) {
    *errors = kind != NVML_MEMORY_ERROR_TYPE_UNCORRECTED || counter != NVML_VOLATILE_ECC || is(device, "ecc");
    return answer(device);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        field->nvmlReturn = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = is(device, "recover");
    }
    return answer(device);
}

/* A set has a bit for each GPU, and how far it has read. */
struct set {
    unsigned long gpus;
    long offset;
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    FILE *file = open_file("events");
    struct set *it = calloc(1, sizeof *it);
    fseek(file, 0, SEEK_END);
    it->offset = ftell(file);
    fclose(file);
    *set = (nvmlEventSet_t)it;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    if (types & nvmlEventTypeXidCriticalError) ((struct set *)set)->gpus |= 1ul << index_of(device);
    return answer(device);
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds) {
    struct set *it = (struct set *)set;
    unsigned index, xid, found = 0;
    FILE *file = open_file("events");
    (void)milliseconds;
    fseek(file, it->offset, SEEK_SET);
    while (!found && fscanf(file, "%u %u", &index, &xid) == 2) {
        it->offset = ftell(file);
        found = it->gpus >> index & 1;
        *event = (nvmlEventData_t){.device = (nvmlDevice_t)(size_t)(index + 1), .eventType = nvmlEventTypeXidCriticalError, .eventData = xid};
    }
    fclose(file);
    return found ? NVML_SUCCESS : NVML_ERROR_TIMEOUT;
}
