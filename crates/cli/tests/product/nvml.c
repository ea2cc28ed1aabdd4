/* Stands in for NVML: two GPUs, whose processes are the "DEVICE PID MIB" lines of the file that NVML_PROCESSES names. */
#include <stdio.h>
#include <stdlib.h>

#ifndef GPUS
#define GPUS 2
#endif

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

/* Whether the variable has this GPU's number. */
static int names(const char *variable, unsigned index) { return getenv(variable) && atoi(getenv(variable)) == (int)index; }

struct process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "550.54.15") < 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *device) { *device = index + 1; return names("NVML_LOST", index) ? GPU_IS_LOST : SUCCESS; }
int nvmlDeviceGetMigMode(size_t device, unsigned *now, unsigned *next) { *now = *next = names("NVML_MIG", device - 1); return SUCCESS; }
int nvmlDeviceGetName(size_t device, char *text, unsigned size) { (void)device; return snprintf(text, size, "NVIDIA A100-SXM4-80GB") < 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(size_t device, unsigned *count, struct process *processes) {
    unsigned room = *count, found = 0, index, pid, mib;
    FILE *list = fopen(getenv("NVML_PROCESSES"), "r");
    while (list && fscanf(list, "%u %u %u", &index, &pid, &mib) == 3) {
        if (index + 1 == device && found++ < room)
            processes[found - 1] = (struct process){pid, (unsigned long long)mib << 20, ~0u, ~0u};
    }
    if (list) fclose(list);
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* The "DEVICE PERCENT" lines of the file that NVML_LOAD names. */
int nvmlDeviceGetUtilizationRates(size_t device, unsigned rates[2]) {
    unsigned index, percent;
    FILE *list = fopen(getenv("NVML_LOAD"), "r");
    rates[0] = rates[1] = 0;
    while (list && fscanf(list, "%u %u", &index, &percent) == 2) {
        if (index + 1 == device) rates[0] = percent;
    }
    if (list) fclose(list);
    return SUCCESS;
}

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

/* Each has used as many GiB as its number, counted from 1. */
int nvmlDeviceGetMemoryInfo_v2(size_t device, struct memory *memory) {
    *memory = (struct memory){memory->version, 80ull << 30, 0, (80ull - device) << 30, (unsigned long long)device << 30};
    return SUCCESS;
}
