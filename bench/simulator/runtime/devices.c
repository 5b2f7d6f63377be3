// The devices of a process: how many there are, which is current, and what they say of themselves.
#include "simulator.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static Gpus gpus;
static bool has_context[MOST_GPUS];
static bool was_forked;
static __thread int current;

static void note_fork(void) { was_forked = true; }

static void start(void) {
    gpus = find_gpus();
    pthread_atfork(NULL, NULL, note_fork);
}

// As in CUDA, the first call reads CUDA_VISIBLE_DEVICES for good, and no later fork can use a device.
static Status initialize(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (was_forked) return failed(NOT_INITIALIZED);
    return gpus.visible_count ? SUCCESS : failed(NO_DEVICE);
}

Status check_device(int device) {
    TRY(initialize());
    return device >= 0 && device < gpus.visible_count ? SUCCESS : failed(INVALID_DEVICE);
}

Status use_current_device(void) {
    TRY(initialize());
    has_context[current] = true;
    return SUCCESS;
}

int current_device(void) { return current; }
int machine_index(int device) { return gpus.visible[device]; }
bool is_forked(void) { return was_forked; }

EXPORT Status cudaGetDeviceCount(int *count) {
    Status status = initialize();
    *count = status == SUCCESS ? gpus.visible_count : 0;
    return status;
}

EXPORT Status cudaGetDevice(int *device) {
    *device = current;
    return initialize();
}

EXPORT Status cudaSetDevice(int device) {
    TRY(check_device(device));
    current = device;
    return use_current_device();
}

EXPORT Status cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}

// Each property that is not 0: its number as an attribute, its place in cudaDeviceProp, and its value. The
// values are an A100's. Some are a size_t there, whose low half comes first.
typedef enum { CUDA_12, CUDA_13 } Layout;
#define ABSENT 0
static const struct {
    int attribute;
    int offset[2];
    int value;
} PROPERTIES[] = {
    {1, {320, 320}, 1024},                // maxThreadsPerBlock
    {2, {324, 324}, 1024},                // maxThreadsDim[0]
    {3, {328, 328}, 1024},                // maxThreadsDim[1]
    {4, {332, 332}, 64},                  // maxThreadsDim[2]
    {5, {336, 336}, INT32_MAX},           // maxGridSize[0]
    {6, {340, 340}, 65535},               // maxGridSize[1]
    {7, {344, 344}, 65535},               // maxGridSize[2]
    {8, {296, 296}, 49152},               // sharedMemPerBlock
    {10, {308, 308}, 32},                 // warpSize
    {12, {304, 304}, 65536},              // regsPerBlock
    {13, {348, ABSENT}, 1410000},         // clockRate
    {16, {388, 384}, 108},                // multiProcessorCount
    {36, {608, ABSENT}, 1215000},         // memoryClockRate
    {37, {612, 592}, 5120},               // memoryBusWidth
    {38, {616, 596}, 40 << 20},           // l2CacheSize
    {39, {624, 604}, 2048},               // maxThreadsPerMultiProcessor
    {41, {604, 588}, 1},                  // unifiedAddressing
    {75, {360, 360}, CAPABILITY_MAJOR},   // major
    {76, {364, 364}, CAPABILITY_MINOR},   // minor
    {81, {640, 624}, 167936},             // sharedMemPerMultiprocessor
    {82, {648, 632}, 65536},              // regsPerMultiprocessor
    {97, {696, 672}, 166912},             // sharedMemPerBlockOptin
};
#define VIRTUAL_MEMORY_ATTRIBUTE 102  // the driver's, which says that expandable segments work
#define PROPERTY_COUNT (sizeof PROPERTIES / sizeof *PROPERTIES)
#define UUID_OFFSET 256
#define MEMORY_OFFSET 288
static const int BUS_OFFSET[] = {584, 568};
static const int PROPERTIES_BYTES[] = {1032, 1008};

static Status describe(char *properties, int device, Layout layout) {
    TRY(check_device(device));
    memset(properties, 0, PROPERTIES_BYTES[layout]);
    strcpy(properties, GPU_NAME);
    uuid_bytes(machine_index(device), (unsigned char *)properties + UUID_OFFSET);
    *(size_t *)(properties + MEMORY_OFFSET) = total_memory();
    *(int *)(properties + BUS_OFFSET[layout]) = machine_index(device);
    for (size_t i = 0; i < PROPERTY_COUNT; i++) {
        int offset = PROPERTIES[i].offset[layout];
        if (offset != ABSENT) *(int *)(properties + offset) = PROPERTIES[i].value;
    }
    return SUCCESS;
}

// The name tells the layout: CUDA 12's headers add the suffix, and CUDA 13's do not.
EXPORT Status cudaGetDeviceProperties(char *properties, int device) {
    return describe(properties, device, CUDA_13);
}

EXPORT Status cudaGetDeviceProperties_v2(char *properties, int device) {
    return describe(properties, device, CUDA_12);
}

EXPORT Status cudaDeviceGetAttribute(int *value, int attribute, int device) {
    TRY(check_device(device));
    *value = attribute == VIRTUAL_MEMORY_ATTRIBUTE;
    for (size_t i = 0; i < PROPERTY_COUNT; i++)
        if (PROPERTIES[i].attribute == attribute) *value = PROPERTIES[i].value;
    return SUCCESS;
}

EXPORT Status cudaDeviceGetPCIBusId(char *text, int bytes, int device) {
    TRY(check_device(device));
    snprintf(text, bytes, "0000:%02X:00.0", machine_index(device));
    return SUCCESS;
}

EXPORT Status cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return SUCCESS;
}

// Scripts mark a range for a profiler with these, also when none is attached.
EXPORT Status cudaProfilerStart(void) { return SUCCESS; }
EXPORT Status cudaProfilerStop(void) { return SUCCESS; }

// What follows is the driver's interface. A device's context is no more than the address of its flag.

EXPORT Status cuInit(unsigned flags) { return initialize(); }
EXPORT Status cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
EXPORT Status cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }

EXPORT Status cuDeviceGet(int *device, int index) {
    *device = index;
    return check_device(index);
}

EXPORT Status cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

EXPORT Status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    TRY(check_device(device));
    *flags = 0;
    *is_active = has_context[device];
    return SUCCESS;
}

EXPORT Status cuDevicePrimaryCtxRetain(bool **context, int device) {
    TRY(check_device(device));
    has_context[device] = true;
    *context = &has_context[device];
    return SUCCESS;
}

EXPORT Status cuCtxGetCurrent(bool **context) {
    *context = &has_context[current];
    return SUCCESS;
}

EXPORT Status cuCtxSetCurrent(bool *context) {
    return context ? cudaSetDevice(context - has_context) : SUCCESS;
}

EXPORT Status cuLogsRegisterCallback(void) { return SUCCESS; }  // This driver logs nothing.
EXPORT Status cuLogsUnregisterCallback(void) { return SUCCESS; }

static Status missing_from_the_driver(void) { return NOT_SUPPORTED; }

// torch looks up all the functions that it may need at once, so each must be found.
EXPORT Status cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *outcome) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)missing_from_the_driver;
    if (outcome) *outcome = 0;
    return SUCCESS;
}

EXPORT Status cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                               uint64_t flags, int *outcome) {
    return cudaGetDriverEntryPoint(name, function, flags, outcome);
}
