/* A stand-in for NVIDIA's library: one card, which does not support reading its power. */
#include <string.h>
typedef struct { unsigned long long total, free, used; } Memory;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "580.126.20"), 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return *card = (void *)8, 0; }
int nvmlDeviceGetName(void *card, char *text, unsigned size) { return strcpy(text, "NVIDIA H100 80GB HBM3"), 0; }
int nvmlDeviceGetMemoryInfo(void *card, Memory *memory) { return *memory = (Memory){80ull << 30, 79ull << 30, 1 << 30}, 0; }
int nvmlDeviceGetEnforcedPowerLimit(void *card, unsigned *milliwatts) { return *milliwatts = 700000, 0; }
int nvmlDeviceGetMaxClockInfo(void *card, int clock, unsigned *mhz) { return *mhz = 1980, 0; }
int nvmlDeviceGetClockInfo(void *card, int clock, unsigned *mhz) { return *mhz = clock == 1 ? 1755 : 2619, 0; }
int nvmlDeviceGetTemperature(void *card, int sensor, unsigned *celsius) { return *celsius = 61, 0; }
int nvmlDeviceGetPowerUsage(void *card, unsigned *milliwatts) { return 3; }
