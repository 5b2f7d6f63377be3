// What the files of the simulated NCCL share. The numbers are those of NCCL's own header.
#pragma once
#include "simulator.h"

typedef enum {
    NCCL_SUCCESS = 0,
    NCCL_CUDA_ERROR = 1,
    NCCL_SYSTEM_ERROR = 2,
    NCCL_INVALID_ARGUMENT = 4,
    NCCL_INVALID_USAGE = 5,
} Result;

typedef enum {
    INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2,
    TYPE_COUNT
} Type;

// From SCALED_SUM on, a number stands for a sum whose terms the ranks first multiply by factors of their own.
typedef enum { SUM, PRODUCT, MAXIMUM, MINIMUM, MEAN, SCALED_SUM } Reduction;

typedef enum {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, SEND, RECEIVE, SPLIT
} Operation;

// Calls are paired by their number within a channel, in the order in which the host made them.
typedef enum { COLLECTIVES, POINT_TO_POINT, SPLITS } Channel;

// Precedes each message, and says which call sent it.
typedef struct {
    Channel channel;
    uint64_t number;
    Operation operation;
    Type type;
    Reduction reduction;
    int root;
    size_t count;   // of elements, as the call gave it
    double factor;  // of a scaled sum
    size_t bytes;   // that follow
} Header;

typedef struct Message {
    struct Message *next;
    Header header;
    char *content;
} Message;

// One rank's connection to another.
typedef struct {
    int socket;
    pthread_t reader;
    pthread_mutex_t sending;
    pthread_mutex_t lock;  // for the inbox and is_closed
    pthread_cond_t arrival;
    Message *inbox;
    bool is_closed;
    uint64_t sends, receives;  // so far
} Peer;

typedef struct {
    uint64_t id;
    int size, rank, device;
    Peer *peers;  // by rank, with one for the rank itself
    _Atomic uint64_t collectives, splits;  // so far
    _Atomic bool is_aborted;
    Stream *_Atomic last_stream;
} Communicator;

// nccl_peers.c
bool connect_ranks(uint64_t id, int size, int rank, int *sockets);
void open_peer(Peer *peer, int socket);
void close_peer(Peer *peer);
void send_message(Peer *peer, Header header, const void *content);
Message *receive_message(Peer *peer, Channel channel, uint64_t number);  // NULL if it can no longer come
void free_message(Message *message);

// nccl_communicators.c
Result refused(Result result, const char *format, ...) __attribute__((format(printf, 2, 3)));

// nccl_arithmetic.c
typedef struct {
    const char *values;
    double factor;
} Term;
extern const struct TypeFacts {
    const char *name;
    size_t bytes;
} TYPES[TYPE_COUNT];
double value_at(const void *address, Type type);
void reduce(void *result, const Term *terms, int ranks, size_t count, Type type, Reduction reduction);
