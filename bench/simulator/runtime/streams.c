// Streams and events.
//
// A stream is a queue of tasks, with a thread that runs them in order. The tasks are NCCL's calls, waits for
// events, and copies behind those. Kernels are not queued: the thread that launches one first waits until the
// stream is idle, and then computes it. Every wait sleeps.
//
// If a task fails, the rest still finish, so that nothing hangs. But each later wait in the process gives the
// error, as after a fault on a real GPU, and so nobody reads what the task should have written.
#include "simulator.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SECONDS_TO_LINGER 5
#define LEAST_PRIORITY 0
#define GREATEST_PRIORITY (-5)
#define LAST_DEFAULT_HANDLE 2  // 0, cudaStreamLegacy and cudaStreamPerThread all mean the default stream

typedef struct Task {
    struct Task *next;
    void (*run)(void *);
    void *argument;
} Task;

struct Stream {
    Task *first, *last;
    uint64_t queued, done;  // how many tasks, since it was made
    bool has_thread;
    pthread_cond_t has_task;
    int priority;
};

// A point in a stream, which is reached when so many of its tasks are done.
typedef struct {
    Stream *stream;
    uint64_t tasks;
} Point;

typedef struct {
    Point point;
    double seconds;  // when the host recorded it
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static Stream default_streams[MOST_GPUS];
static int unfinished;  // tasks, in all streams
static const char *_Atomic failure;

// Whether a kernel must synchronize its stream before it computes. Reading this is far cheaper than that.
EXPORT _Atomic int lockstep_queued;

Stream *stream_of(Stream *handle) {
    return (uintptr_t)handle > LAST_DEFAULT_HANDLE ? handle : &default_streams[current_device()];
}

static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    while (true) {
        while (!stream->first) pthread_cond_wait(&stream->has_task, &lock);
        Task *task = stream->first;
        stream->first = task->next;
        pthread_mutex_unlock(&lock);
        task->run(task->argument);
        free(task);
        pthread_mutex_lock(&lock);
        stream->done++;
        unfinished--;
        lockstep_queued = unfinished || failure;
        pthread_cond_broadcast(&progress);
    }
    return NULL;
}

// The thread takes no signals, which are meant for the program's own threads.
pthread_t start_thread(void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, argument)) {
        fputs("The host allows the simulated GPUs no further thread.\n", stderr);
        abort();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return thread;
}

void enqueue(Stream *stream, void (*run)(void *), void *argument) {
    Task *task = allocated(sizeof *task);
    *task = (Task){NULL, run, argument};
    pthread_mutex_lock(&lock);
    if (!stream->has_thread) {
        stream->has_thread = true;
        pthread_cond_init(&stream->has_task, NULL);
        pthread_detach(start_thread(serve, stream));
    }
    if (stream->first)
        stream->last->next = task;
    else
        stream->first = task;
    stream->last = task;
    stream->queued++;
    unfinished++;
    lockstep_queued = true;
    pthread_cond_signal(&stream->has_task);
    pthread_mutex_unlock(&lock);
}

// Only the first failure is kept, since the others follow from it.
void fail_queued_work(const char *message) {
    pthread_mutex_lock(&lock);
    if (!failure) {
        failure = strdup(message);
        lockstep_queued = true;
        fprintf(stderr, "%s\n", message);
        pthread_cond_broadcast(&progress);
    }
    pthread_mutex_unlock(&lock);
}

const char *queued_failure(void) { return failure; }

static Status outcome(void) { return failure ? failed(QUEUED_WORK_FAILED) : SUCCESS; }

static Point end_of(Stream *stream) {
    pthread_mutex_lock(&lock);
    Point end = {stream, stream->queued};
    pthread_mutex_unlock(&lock);
    return end;
}

static bool is_reached(Point point) {
    pthread_mutex_lock(&lock);
    bool is_done = !point.stream || point.stream->done >= point.tasks;
    pthread_mutex_unlock(&lock);
    return is_done;
}

static Status wait_until(Point point) {
    pthread_mutex_lock(&lock);
    while (point.stream && point.stream->done < point.tasks && !failure) pthread_cond_wait(&progress, &lock);
    pthread_mutex_unlock(&lock);
    return outcome();
}

bool is_idle(Stream *stream) { return is_reached(end_of(stream)); }
Status wait_for(Stream *stream) { return wait_until(end_of(stream)); }

Status wait_for_all(void) {
    pthread_mutex_lock(&lock);
    while (unfinished && !failure) pthread_cond_wait(&progress, &lock);
    pthread_mutex_unlock(&lock);
    return outcome();
}

// Gives the queued tasks a moment. A rank may end right after its last call, for which its peers still wait.
void linger(void) {
    if (is_forked()) return;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += SECONDS_TO_LINGER;
    pthread_mutex_lock(&lock);
    while (unfinished && !failure && !pthread_cond_timedwait(&progress, &lock, &deadline)) continue;
    pthread_mutex_unlock(&lock);
}

EXPORT Status cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    TRY(use_current_device());
    *stream = allocated(sizeof **stream);
    (*stream)->priority = priority;
    return SUCCESS;
}

EXPORT Status cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, LEAST_PRIORITY);
}

EXPORT Status cudaStreamCreate(Stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }

// Its events may outlive a stream, so it is kept.
EXPORT Status cudaStreamDestroy(Stream *stream) { return SUCCESS; }

EXPORT Status cudaStreamGetPriority(Stream *handle, int *priority) {
    *priority = stream_of(handle)->priority;
    return SUCCESS;
}

EXPORT Status cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = LEAST_PRIORITY;
    *greatest = GREATEST_PRIORITY;
    return SUCCESS;
}

EXPORT Status cudaStreamSynchronize(Stream *handle) {
    TRY(use_current_device());
    return wait_for(stream_of(handle));
}

EXPORT Status cudaDeviceSynchronize(void) {
    TRY(use_current_device());
    return wait_for_all();
}

EXPORT Status cudaStreamQuery(Stream *handle) {
    TRY(use_current_device());
    bool is_done = is_idle(stream_of(handle));
    TRY(outcome());
    return is_done ? SUCCESS : NOT_READY;
}

static void run_wait(void *point) {
    wait_until(*(Point *)point);
    free(point);
}

EXPORT Status cudaStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    TRY(use_current_device());
    if (!is_reached(event->point)) {
        Point *point = allocated(sizeof *point);
        *point = event->point;
        enqueue(stream_of(handle), run_wait, point);
    }
    return SUCCESS;
}

EXPORT Status cudaEventCreate(Event **event) {
    TRY(use_current_device());
    *event = allocated(sizeof **event);
    return SUCCESS;
}

EXPORT Status cudaEventCreateWithFlags(Event **event, unsigned flags) { return cudaEventCreate(event); }

EXPORT Status cudaEventDestroy(Event *event) {
    free(event);
    return SUCCESS;
}

EXPORT Status cudaEventRecord(Event *event, Stream *handle) {
    TRY(use_current_device());
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = (Event){end_of(stream_of(handle)), now.tv_sec + now.tv_nsec * 1e-9};
    return SUCCESS;
}

EXPORT Status cudaEventRecordWithFlags(Event *event, Stream *handle, unsigned flags) {
    return cudaEventRecord(event, handle);
}

// This gives no task's failure. torch's watchdog asks, and would end the process without a traceback.
EXPORT Status cudaEventQuery(Event *event) {
    return is_forked() || is_reached(event->point) ? SUCCESS : NOT_READY;
}

EXPORT Status cudaEventSynchronize(Event *event) {
    return is_forked() ? failed(NOT_INITIALIZED) : wait_until(event->point);
}

EXPORT Status cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    *milliseconds = 1e3 * (end->seconds - start->seconds);
    return SUCCESS;
}

// No stream ever captures a graph. CUDA 12 has the functions with a suffix.
EXPORT Status cudaStreamIsCapturing(Stream *handle, int *is_capturing) {
    *is_capturing = 0;
    return SUCCESS;
}

#define SAME_AS(function) __attribute__((alias(#function)))
EXPORT Status cudaStreamGetCaptureInfo(Stream *, int *) SAME_AS(cudaStreamIsCapturing);
EXPORT Status cudaStreamGetCaptureInfo_v2(Stream *, int *) SAME_AS(cudaStreamIsCapturing);
EXPORT Status cudaStreamGetCaptureInfo_v3(Stream *, int *) SAME_AS(cudaStreamIsCapturing);
EXPORT Status cudaEventElapsedTime_v2(float *, Event *, Event *) SAME_AS(cudaEventElapsedTime);
EXPORT Status cudaThreadExchangeStreamCaptureMode(int *mode) { return SUCCESS; }
