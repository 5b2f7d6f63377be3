// Makes, splits and ends NCCL's communicators. As in NCCL, these calls hold the host until all ranks have come.
#include "nccl.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

#define NO_COLOR (-1)

typedef struct {
    uint64_t id;
    char unused[120];
} UniqueId;

// What the ranks tell each other when they join or split.
typedef struct {
    int gpu, color, key;
} Introduction;

static char last_error[512];

Result refused(Result result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return result;
}

EXPORT const char *ncclGetLastError(Communicator *communicator) { return last_error; }

// A queued call's failure is given by the next wait for the GPU instead, on the script's own thread.
EXPORT Result ncclCommGetAsyncError(Communicator *communicator, Result *error) {
    *error = NCCL_SUCCESS;
    return NCCL_SUCCESS;
}

EXPORT Result ncclGetUniqueId(UniqueId *unique) {
    memset(unique, 0, sizeof *unique);
    if (getrandom(&unique->id, sizeof unique->id, 0) < 0) return refused(NCCL_SYSTEM_ERROR, "%s", strerror(errno));
    return NCCL_SUCCESS;
}

static void linger_at_exit(void) { atexit(linger); }

static Communicator *new_communicator(uint64_t id, int size, int rank, int device, const int *sockets) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, linger_at_exit);
    Communicator *made = allocated(sizeof *made);
    made->id = id;
    made->size = size;
    made->rank = rank;
    made->device = device;
    made->peers = allocated(size * sizeof(Peer));
    for (int other = 0; other < size; other++) open_peer(&made->peers[other], other == rank ? -1 : sockets[other]);
    return made;
}

// Fills `all` with each rank's introduction.
static Result introduce(Communicator *communicator, Introduction own, Introduction *all) {
    Header header = {.channel = SPLITS, .number = communicator->splits++, .operation = SPLIT, .bytes = sizeof own};
    for (int rank = 0; rank < communicator->size; rank++) send_message(&communicator->peers[rank], header, &own);
    for (int rank = 0; rank < communicator->size; rank++) {
        Message *message = receive_message(&communicator->peers[rank], SPLITS, header.number);
        if (!message) return refused(NCCL_SYSTEM_ERROR, PEER_GONE ": rank %d of the group has ended.", rank);
        memcpy(&all[rank], message->content, sizeof own);
        free_message(message);
    }
    return NCCL_SUCCESS;
}

static Result join(Communicator **made, uint64_t id, int size, int rank, int device) {
    if (size < 1 || rank < 0 || rank >= size)
        return refused(NCCL_INVALID_ARGUMENT, "Invalid rank requested : %d/%d", rank, size);
    int sockets[size];
    if (!connect_ranks(id, size, rank, sockets))
        return refused(NCCL_SYSTEM_ERROR, GAP " NCCL here, since its sockets fail: %s", strerror(errno));
    *made = new_communicator(id, size, rank, device, sockets);
    Introduction all[size];
    Result result = introduce(*made, (Introduction){.gpu = machine_index(device)}, all);
    for (int one = 0; one < size && result == NCCL_SUCCESS; one++)
        for (int other = one + 1; other < size; other++)
            if (all[one].gpu == all[other].gpu)
                return refused(NCCL_INVALID_USAGE, "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d",
                               one, other, all[one].gpu);
    return result;
}

EXPORT Result ncclCommInitRank(Communicator **made, int size, UniqueId unique, int rank) {
    Status status = use_current_device();
    if (status != SUCCESS) return refused(NCCL_CUDA_ERROR, "Cuda failure %d", status);
    return join(made, unique.id, size, rank, current_device());
}

EXPORT Result ncclCommInitRankConfig(Communicator **made, int size, UniqueId unique, int rank, void *config) {
    return ncclCommInitRank(made, size, unique, rank);
}

EXPORT Result ncclCommInitRankScalable(Communicator **made, int size, int rank, int ids, UniqueId *unique,
                                       void *config) {
    return ncclCommInitRank(made, size, unique[0], rank);
}

// One process has all the ranks, as under DataParallel.
EXPORT Result ncclCommInitAll(Communicator **made, int size, const int *devices) {
    int sockets[size][size];
    for (int one = 0; one < size; one++) {
        for (int other = one + 1; other < size; other++) {
            int pair[2];
            if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
                return refused(NCCL_SYSTEM_ERROR, GAP " NCCL here, since its sockets fail: %s", strerror(errno));
            sockets[one][other] = pair[0];
            sockets[other][one] = pair[1];
        }
        made[one] = new_communicator(0, size, one, devices ? devices[one] : one, sockets[one]);
    }
    return NCCL_SUCCESS;
}

// The ranks of one color form a group, in the order of their keys, and then of their old ranks.
EXPORT Result ncclCommSplit(Communicator *parent, int color, int key, Communicator **made, void *config) {
    Introduction all[parent->size];
    Result result = introduce(parent, (Introduction){.color = color, .key = key}, all);
    *made = NULL;
    if (result != NCCL_SUCCESS || color == NO_COLOR) return result;
    int size = 0, rank = 0;
    for (int other = 0; other < parent->size; other++) {
        if (all[other].color != color) continue;
        size++;
        if (all[other].key < key || (all[other].key == key && other < parent->rank)) rank++;
    }
    const uint64_t mixer = 0x9e3779b97f4a7c15;  // any large odd number
    uint64_t id = (parent->id * mixer + parent->splits) * mixer + color;
    return join(made, id, size, rank, parent->device);
}

EXPORT Result ncclCommFinalize(Communicator *communicator) {
    Stream *stream = communicator->last_stream;
    if (stream && !is_forked()) wait_for(stream);
    return NCCL_SUCCESS;
}

// The queued calls end unfinished. They still refer to the communicator, so its few bytes are never freed.
EXPORT Result ncclCommAbort(Communicator *communicator) {
    if (!communicator || is_forked() || communicator->is_aborted) return NCCL_SUCCESS;
    linger();  // torch aborts the groups that a script leaves open at its end
    communicator->is_aborted = true;
    for (int rank = 0; rank < communicator->size; rank++) close_peer(&communicator->peers[rank]);
    return NCCL_SUCCESS;
}

EXPORT Result ncclCommDestroy(Communicator *communicator) {
    if (communicator) ncclCommFinalize(communicator);
    return ncclCommAbort(communicator);
}

EXPORT Result ncclCommCount(Communicator *communicator, int *size) {
    *size = communicator->size;
    return NCCL_SUCCESS;
}

EXPORT Result ncclCommUserRank(Communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return NCCL_SUCCESS;
}

EXPORT Result ncclCommCuDevice(Communicator *communicator, int *device) {
    *device = communicator->device;
    return NCCL_SUCCESS;
}

// Registering a buffer only makes real transfers faster.
EXPORT Result ncclCommRegister(Communicator *communicator, void *buffer, size_t bytes, void **handle) {
    *handle = buffer;
    return NCCL_SUCCESS;
}

EXPORT Result ncclCommDeregister(Communicator *communicator, void *handle) { return NCCL_SUCCESS; }

Status cudaMalloc(void **pointer, size_t bytes), cudaFree(void *pointer);
EXPORT Result ncclMemAlloc(void **pointer, size_t bytes) {
    return cudaMalloc(pointer, bytes) == SUCCESS ? NCCL_SUCCESS : NCCL_CUDA_ERROR;
}

EXPORT Result ncclMemFree(void *pointer) { return cudaFree(pointer) == SUCCESS ? NCCL_SUCCESS : NCCL_CUDA_ERROR; }
