// Device memory and pinned memory, which are both the host's, and the copies between them.
#include "simulator.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef enum { PAGEABLE = 0, PINNED = 1, DEVICE = 2 } Kind;  // as in cudaMemoryType

// torch's allocators ask for few and large regions, so a list will do.
typedef struct Region {
    struct Region *next;
    char *start;
    size_t bytes;
    int device;
} Region;

static Region *regions;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void *start, size_t bytes) {
    Region *region = allocated(sizeof *region);
    pthread_mutex_lock(&lock);
    *region = (Region){regions, start, bytes, current_device()};
    regions = region;
    pthread_mutex_unlock(&lock);
}

// Returns the region that holds an address, or one of no bytes. A fork has none, and may find the lock held.
static Region look_up(const void *pointer, bool forgets) {
    Region found = {.device = current_device()};
    if (is_forked()) return found;
    pthread_mutex_lock(&lock);
    for (Region **link = &regions; *link; link = &(*link)->next) {
        Region *region = *link;
        if ((uintptr_t)pointer - (uintptr_t)region->start >= region->bytes) continue;
        found = *region;
        if (forgets) {
            *link = region->next;
            free(region);
        }
        break;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

// Pages take up memory only once they are written.
static Status map(void **pointer, size_t bytes, Kind kind) {
    TRY(use_current_device());
    *pointer = NULL;
    if (!bytes) return SUCCESS;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return failed(OUT_OF_MEMORY);
    // A loader's workers cannot use it, and would make the parent copy each page that it writes.
    if (kind == DEVICE) madvise(start, bytes, MADV_DONTFORK);
    *pointer = kind == DEVICE ? on_device(start) : start;
    remember(*pointer, bytes);
    return SUCCESS;
}

static Status unmap(void *pointer) {
    Region region = look_up(pointer, true);
    if (region.bytes) {
        wait_for_all();  // as CUDA does, since queued work may still use it
        munmap(on_host(region.start), region.bytes);
    }
    return SUCCESS;
}

EXPORT Status cudaMalloc(void **pointer, size_t bytes) {
    return bytes > total_memory() ? failed(OUT_OF_MEMORY) : map(pointer, bytes, DEVICE);
}

EXPORT Status cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return map(pointer, bytes, PINNED); }
EXPORT Status cudaMallocHost(void **pointer, size_t bytes) { return map(pointer, bytes, PINNED); }
EXPORT Status cudaFree(void *pointer) { return unmap(pointer); }
EXPORT Status cudaFreeHost(void *pointer) { return unmap(pointer); }

EXPORT Status cudaHostRegister(void *start, size_t bytes, unsigned flags) {
    TRY(use_current_device());
    remember(start, bytes);
    return SUCCESS;
}

EXPORT Status cudaHostUnregister(void *start) {
    look_up(start, true);
    return SUCCESS;
}

EXPORT Status cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = free_memory();
    *total_bytes = total_memory();
    return use_current_device();
}

typedef struct {
    Kind kind;
    int device;
    const void *device_pointer, *host_pointer;
} PointerAttributes;

// The kernels hand out device memory of their own, which is in no region.
EXPORT Status cudaPointerGetAttributes(PointerAttributes *attributes, const void *pointer) {
    Region region = look_up(pointer, false);
    if (is_on_device(pointer))
        *attributes = (PointerAttributes){DEVICE, region.device, pointer, NULL};
    else if (region.bytes)
        *attributes = (PointerAttributes){PINNED, region.device, on_device(pointer), pointer};
    else
        *attributes = (PointerAttributes){PAGEABLE, region.device, NULL, pointer};
    return SUCCESS;
}

typedef struct {
    void *destination;
    const void *source;
    size_t bytes;
} Copy;

static void run_copy(void *argument) {
    Copy *copy = argument;
    memmove(copy->destination, copy->source, copy->bytes);
    free(copy);
}

// A copy within the devices is queued. One that involves the host waits, as CUDA's may.
EXPORT Status cudaMemcpyAsync(void *destination, const void *source, size_t bytes, int direction, Stream *handle) {
    TRY(use_current_device());
    Stream *stream = stream_of(handle);
    if (is_on_device(destination) && is_on_device(source) && !is_idle(stream)) {
        Copy *copy = allocated(sizeof *copy);
        *copy = (Copy){on_host(destination), on_host(source), bytes};
        enqueue(stream, run_copy, copy);
        return SUCCESS;
    }
    TRY(wait_for(stream));
    memmove(on_host(destination), on_host(source), bytes);
    return SUCCESS;
}

EXPORT Status cudaMemcpy(void *destination, const void *source, size_t bytes, int direction) {
    return cudaMemcpyAsync(destination, source, bytes, direction, NULL);
}

EXPORT Status cudaMemcpyPeerAsync(void *destination, int to, const void *source, int from, size_t bytes,
                                  Stream *handle) {
    return cudaMemcpyAsync(destination, source, bytes, 0, handle);
}

EXPORT Status cudaMemsetAsync(void *destination, int value, size_t bytes, Stream *handle) {
    TRY(use_current_device());
    TRY(wait_for(stream_of(handle)));
    memset(on_host(destination), value, bytes);
    return SUCCESS;
}

EXPORT Status cudaMemset(void *destination, int value, size_t bytes) {
    return cudaMemsetAsync(destination, value, bytes, NULL);
}

// With expandable_segments, torch reserves addresses, and maps memory to them piece by piece. The host does
// that by itself for each page that is written, so only giving memory back takes any work.

EXPORT Status cuMemAddressReserve(void **pointer, size_t bytes, size_t alignment, void *hint, uint64_t flags) {
    return map(pointer, bytes, DEVICE);
}

// A piece's handle holds its size. torch relies on running out of pieces before it runs out of addresses.
static _Atomic size_t bytes_in_pieces[MOST_GPUS];
#define DEVICE_SHIFT 56  // The handle's top byte is the device.

EXPORT Status cuMemCreate(uint64_t *handle, size_t bytes, const void *properties, uint64_t flags) {
    if (bytes_in_pieces[current_device()] + bytes > total_memory()) return OUT_OF_MEMORY;
    bytes_in_pieces[current_device()] += bytes;
    *handle = (uint64_t)current_device() << DEVICE_SHIFT | bytes;
    return SUCCESS;
}

EXPORT Status cuMemRelease(uint64_t handle) {
    bytes_in_pieces[handle >> DEVICE_SHIFT] -= handle & (((uint64_t)1 << DEVICE_SHIFT) - 1);
    return SUCCESS;
}

EXPORT Status cuMemUnmap(void *pointer, size_t bytes) {
    return madvise(on_host(pointer), bytes, MADV_DONTNEED) ? INVALID_VALUE : SUCCESS;
}

EXPORT Status cuMemGetAllocationGranularity(size_t *bytes, const void *properties, int option) {
    *bytes = 2 << 20;
    return SUCCESS;
}

EXPORT Status cuMemAddressFree(void *pointer, size_t bytes) { return unmap(pointer); }
EXPORT Status cuMemMap(void) { return SUCCESS; }
EXPORT Status cuMemSetAccess(void) { return SUCCESS; }
