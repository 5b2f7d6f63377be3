// NCCL's collectives, sends and receives.
//
// A call is queued on its stream, and returns at once. When its turn comes, the rank sends each peer the part
// of its input that the peer needs, and then makes its output from what they have sent. Every peer gets at least
// a header, so all ranks find out if their calls differ, where NCCL would hang or give garbage.
//
// The calls of a group form one task, which sends for all of them before it waits for any.
#include "nccl.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_FACTORS 1024
#define FACTOR_ON_DEVICE 0  // a ncclScalarResidence_t

// The factor of a scaled sum. One that lies on the device is read only when the call runs.
typedef struct {
    bool is_in_use;
    const void *address;
    double value;
} Factor;

typedef struct Call {
    struct Call *next;
    Communicator *communicator;
    Stream *stream;
    Header header;  // for a send or a receive, its root is the peer
    const char *input;
    char *output;
    const void *factor_address;
} Call;

static Factor factors[MOST_FACTORS];
static pthread_mutex_t factors_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int group_depth;
static __thread Call *grouped, *last_grouped;

static bool reduces(Operation operation) {
    return operation == ALL_REDUCE || operation == REDUCE || operation == REDUCE_SCATTER;
}

static size_t bytes_of(const Header *header) { return header->count * TYPES[header->type].bytes; }

// Returns whether a collective moves data from one rank to another.
static bool flows(const Header *header, int from, int to) {
    switch (header->operation) {
        case BROADCAST:
        case SCATTER: return from == header->root;
        case REDUCE:
        case GATHER: return to == header->root;
        default: return true;
    }
}

// Returns the part of a collective's input that is meant for a rank.
static const char *part_for(const Call *call, int rank) {
    Operation operation = call->header.operation;
    bool is_divided = operation == REDUCE_SCATTER || operation == ALL_TO_ALL || operation == SCATTER;
    return call->input + (is_divided ? rank * bytes_of(&call->header) : 0);
}

// Returns the place in a collective's output for what a rank sends.
static char *place_for(const Call *call, int rank) {
    Operation operation = call->header.operation;
    bool is_divided = operation == ALL_GATHER || operation == ALL_TO_ALL || operation == GATHER;
    return call->output + (is_divided ? rank * bytes_of(&call->header) : 0);
}

static void describe(const Header *header, char *text, size_t bytes) {
    static const char *const OPERATIONS[] = {"all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather",
                                             "all_to_all", "gather", "scatter", "send", "recv"};
    static const char *const REDUCTIONS[] = {" (sum)", " (product)", " (max)", " (min)", " (avg)", " (scaled sum)"};
    int length = snprintf(text, bytes, "%s%s of %zu %s", OPERATIONS[header->operation],
                          reduces(header->operation) ? REDUCTIONS[header->reduction] : "", header->count,
                          TYPES[header->type].name);
    if (header->channel == COLLECTIVES && header->root >= 0)
        snprintf(text + length, bytes - length, " with the root %d", header->root);
}

// Where data is only moved, the types may differ as long as the bytes do not.
static bool agree(const Header *own, const Header *other) {
    if (bytes_of(own) != bytes_of(other)) return false;
    if (own->channel == POINT_TO_POINT) return true;
    if (own->operation != other->operation || own->root != other->root) return false;
    return !reduces(own->operation) || (own->type == other->type && own->reduction == other->reduction);
}

// Returns a rank's message for this call. If there can be none, the process's queued work fails.
static Message *message_from(const Call *call, int rank) {
    Communicator *communicator = call->communicator;
    if (queued_failure()) return NULL;
    Message *message = receive_message(&communicator->peers[rank], call->header.channel, call->header.number);
    if (message && agree(&call->header, &message->header)) return message;
    char own[128], other[128], error[512];
    describe(&call->header, own, sizeof own);
    if (message) {
        describe(&message->header, other, sizeof other);
        snprintf(error, sizeof error, MISMATCH ": in a group of %d, rank %d called %s, and rank %d called %s.",
                 communicator->size, communicator->rank, own, rank, other);
    } else {
        snprintf(error, sizeof error, PEER_GONE ": in a group of %d, rank %d called %s, and rank %d has left.",
                 communicator->size, communicator->rank, own, rank);
    }
    if (!communicator->is_aborted) fail_queued_work(error);
    free_message(message);
    return NULL;
}

static void send_input(Call *call) {
    Communicator *communicator = call->communicator;
    if (call->factor_address) call->header.factor = value_at(call->factor_address, call->header.type);
    Header header = call->header;
    if (header.operation == SEND) {
        header.bytes = bytes_of(&header);
        send_message(&communicator->peers[header.root], header, call->input);
    }
    for (int rank = 0; header.channel == COLLECTIVES && rank < communicator->size; rank++) {
        header.bytes = flows(&header, communicator->rank, rank) ? bytes_of(&header) : 0;
        if (rank != communicator->rank) send_message(&communicator->peers[rank], header, part_for(call, rank));
    }
}

// `terms` has what each rank has sent, and this rank's own part.
static void combine(const Call *call, const Term *terms) {
    const Header *header = &call->header;
    int own = call->communicator->rank, size = call->communicator->size;
    if (reduces(header->operation)) {
        if (flows(header, own, own))
            reduce(call->output, terms, size, header->count, header->type, header->reduction);
        return;
    }
    // The rank's own part goes first, since the output may overlap the input.
    for (int turn = 0; turn < size; turn++) {
        int rank = (own + turn) % size;
        if (flows(header, rank, own)) memmove(place_for(call, rank), terms[rank].values, bytes_of(header));
    }
}

static void finish_collective(const Call *call) {
    int own = call->communicator->rank, size = call->communicator->size;
    Message *messages[size];
    Term terms[size];
    bool is_whole = true;
    for (int rank = 0; rank < size; rank++) {
        messages[rank] = rank == own ? NULL : message_from(call, rank);
        if (rank == own)
            terms[rank] = (Term){part_for(call, own), call->header.factor};
        else if (messages[rank])
            terms[rank] = (Term){messages[rank]->content, messages[rank]->header.factor};
        else
            is_whole = false;
    }
    if (is_whole) combine(call, terms);
    for (int rank = 0; rank < size; rank++) free_message(messages[rank]);
}

static void finish_receive(const Call *call) {
    Message *message = message_from(call, call->header.root);
    if (message) memcpy(call->output, message->content, message->header.bytes);
    free_message(message);
}

static void run_calls(void *first) {
    // After a failure the inputs may be garbage, which no peer must get.
    for (Call *call = first; call && !queued_failure(); call = call->next) send_input(call);
    for (Call *call = first, *next; call; call = next) {
        if (call->header.channel == COLLECTIVES) finish_collective(call);
        if (call->header.operation == RECEIVE) finish_receive(call);
        next = call->next;
        free(call);
    }
}

EXPORT Result ncclGroupStart(void) {
    group_depth++;
    return NCCL_SUCCESS;
}

// Queues one task for each stream that the group's calls name.
EXPORT Result ncclGroupEnd(void) {
    if (!group_depth) return refused(NCCL_INVALID_USAGE, "ncclGroupEnd: not in a group call.");
    group_depth--;
    while (grouped && !group_depth) {
        Stream *stream = grouped->stream;
        Call *task = NULL, **end_of_task = &task;
        for (Call **link = &grouped; *link;) {
            Call *call = *link;
            if (call->stream != stream) {
                link = &call->next;
                continue;
            }
            *link = call->next;
            call->next = NULL;
            *end_of_task = call;
            end_of_task = &call->next;
        }
        enqueue(stream, run_calls, task);
    }
    return NCCL_SUCCESS;
}

// `root` is the peer of a send or a receive, and -1 for a collective that has no root.
static Result submit(Operation operation, const void *input, void *output, size_t count, Type type,
                     Reduction reduction, int root, Communicator *communicator, Stream *handle) {
    bool is_collective = operation != SEND && operation != RECEIVE;
    if (is_forked()) return refused(NCCL_CUDA_ERROR, "Cuda failure 'initialization error'");
    if (type >= TYPE_COUNT || reduction >= SCALED_SUM + MOST_FACTORS) gap("this type or reduction of NCCL's");
    if (root >= communicator->size || root < (is_collective ? -1 : 0))
        return refused(NCCL_INVALID_ARGUMENT, "invalid root or peer %d, in a group of %d", root, communicator->size);
    if (!count) return NCCL_SUCCESS;  // NCCL drops these too

    Header header = {.operation = operation, .type = type, .reduction = reduction, .root = root, .count = count};
    header.channel = is_collective ? COLLECTIVES : POINT_TO_POINT;
    if (is_collective)
        header.number = communicator->collectives++;
    else if (operation == SEND)
        header.number = communicator->peers[root].sends++;
    else
        header.number = communicator->peers[root].receives++;

    Call *call = allocated(sizeof *call);
    *call = (Call){NULL, communicator, stream_of(handle), header, on_host(input), on_host(output)};
    if (reduction >= SCALED_SUM) {
        call->header.reduction = SCALED_SUM;
        call->header.factor = factors[reduction - SCALED_SUM].value;
        call->factor_address = factors[reduction - SCALED_SUM].address;
    }
    communicator->last_stream = call->stream;
    ncclGroupStart();
    if (grouped)
        last_grouped->next = call;
    else
        grouped = call;
    last_grouped = call;
    return ncclGroupEnd();
}

EXPORT Result ncclRedOpCreatePreMulSum(Reduction *made, void *factor, Type type, int residence,
                                       Communicator *communicator) {
    pthread_mutex_lock(&factors_lock);
    int place = 0;
    while (place < MOST_FACTORS && factors[place].is_in_use) place++;
    if (place < MOST_FACTORS && residence == FACTOR_ON_DEVICE)
        factors[place] = (Factor){true, .address = on_host(factor)};
    else if (place < MOST_FACTORS)
        factors[place] = (Factor){true, .value = value_at(factor, type)};
    pthread_mutex_unlock(&factors_lock);
    if (place == MOST_FACTORS) gap("so many scaled sums at once");
    *made = SCALED_SUM + place;
    return NCCL_SUCCESS;
}

EXPORT Result ncclRedOpDestroy(Reduction reduction, Communicator *communicator) {
    if (reduction < SCALED_SUM || reduction >= SCALED_SUM + MOST_FACTORS) return NCCL_INVALID_ARGUMENT;
    pthread_mutex_lock(&factors_lock);
    factors[reduction - SCALED_SUM].is_in_use = false;
    pthread_mutex_unlock(&factors_lock);
    return NCCL_SUCCESS;
}

// NCCL's functions all begin and end with the same parameters.
#define DATA const void *input, void *output, size_t count, Type type
#define PLACE Communicator *communicator, Stream *stream

EXPORT Result ncclAllReduce(DATA, Reduction reduction, PLACE) {
    return submit(ALL_REDUCE, input, output, count, type, reduction, -1, communicator, stream);
}

EXPORT Result ncclReduce(DATA, Reduction reduction, int root, PLACE) {
    return submit(REDUCE, input, output, count, type, reduction, root, communicator, stream);
}

EXPORT Result ncclReduceScatter(DATA, Reduction reduction, PLACE) {
    return submit(REDUCE_SCATTER, input, output, count, type, reduction, -1, communicator, stream);
}

EXPORT Result ncclAllGather(DATA, PLACE) {
    return submit(ALL_GATHER, input, output, count, type, SUM, -1, communicator, stream);
}

EXPORT Result ncclAlltoAll(DATA, PLACE) {
    return submit(ALL_TO_ALL, input, output, count, type, SUM, -1, communicator, stream);
}

EXPORT Result ncclBroadcast(DATA, int root, PLACE) {
    return submit(BROADCAST, input, output, count, type, SUM, root, communicator, stream);
}

EXPORT Result ncclGather(DATA, int root, PLACE) {
    return submit(GATHER, input, output, count, type, SUM, root, communicator, stream);
}

EXPORT Result ncclScatter(DATA, int root, PLACE) {
    return submit(SCATTER, input, output, count, type, SUM, root, communicator, stream);
}

EXPORT Result ncclBcast(void *buffer, size_t count, Type type, int root, PLACE) {
    return submit(BROADCAST, buffer, buffer, count, type, SUM, root, communicator, stream);
}

EXPORT Result ncclSend(const void *input, size_t count, Type type, int peer, PLACE) {
    return submit(SEND, input, NULL, count, type, SUM, peer, communicator, stream);
}

EXPORT Result ncclRecv(void *output, size_t count, Type type, int peer, PLACE) {
    return submit(RECEIVE, NULL, output, count, type, SUM, peer, communicator, stream);
}
