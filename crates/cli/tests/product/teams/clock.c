// Loaded before libfaketime, this makes the machine's uptime follow the faked wall clock, so that time really passes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int (*faked)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    return faked(clock == CLOCK_BOOTTIME ? CLOCK_REALTIME : clock, time);
}
