// Carries messages between the ranks of a communicator.
//
// Each pair has a Unix socket with an abstract name, which leaves no file behind and closes when a rank dies.
// A thread reads all that arrives into an inbox, so that a sender never waits for the receiver's call.
#include "nccl.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MICROSECONDS_BETWEEN_TRIES 10000

static bool write_all(int socket, const void *content, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written = send(socket, (const char *)content + done, bytes - done, MSG_NOSIGNAL);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += written;
    }
    return true;
}

static bool read_all(int socket, void *content, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = recv(socket, (char *)content + done, bytes - done, MSG_WAITALL);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        if (got > 0) done += got;
    }
    return true;
}

static struct sockaddr_un address_of(uint64_t id, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "lockstep-nccl/%" PRIx64 "/%d", id, rank);
    return address;
}

// An abstract name has no permissions, so anybody on the machine could be at the other end.
static bool is_same_user(int socket) {
    struct ucred other;
    socklen_t bytes = sizeof other;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &bytes) && other.uid == geteuid();
}

// Returns a socket to a rank, once that listens, or -1.
static int call_rank(uint64_t id, int rank, int own_rank) {
    struct sockaddr_un address = address_of(id, rank);
    int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (own < 0) return -1;
    while (connect(own, (struct sockaddr *)&address, sizeof address)) {
        if (errno != ECONNREFUSED && errno != EINTR) break;
        usleep(MICROSECONDS_BETWEEN_TRIES);
    }
    if (is_same_user(own) && write_all(own, &own_rank, sizeof own_rank)) return own;
    close(own);
    return -1;
}

// Waits until a higher rank calls, and keeps its socket.
static bool answer_rank(int listener, int size, int own_rank, int *sockets) {
    while (true) {
        int caller = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (caller < 0 && errno == EINTR) continue;
        if (caller < 0) return false;
        int rank;
        if (is_same_user(caller) && read_all(caller, &rank, sizeof rank) && rank > own_rank && rank < size) {
            sockets[rank] = caller;
            return true;
        }
        close(caller);
    }
}

// Each rank calls the lower ones, and is called by the higher ones. As in NCCL, this waits for them all.
bool connect_ranks(uint64_t id, int size, int rank, int *sockets) {
    struct sockaddr_un address = address_of(id, rank);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0) return false;
    bool is_well = !bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, size);
    for (int other = 0; other < rank && is_well; other++) {
        sockets[other] = call_rank(id, other, rank);
        is_well = sockets[other] >= 0;
    }
    for (int other = rank + 1; other < size && is_well; other++)
        is_well = answer_rank(listener, size, rank, sockets);
    close(listener);
    return is_well;
}

static Message *new_message(Header header) {
    Message *message = allocated(sizeof *message);
    *message = (Message){NULL, header, allocated(header.bytes)};
    return message;
}

void free_message(Message *message) {
    if (message) free(message->content);
    free(message);
}

static void deliver(Peer *peer, Message *message) {
    pthread_mutex_lock(&peer->lock);
    message->next = peer->inbox;
    peer->inbox = message;
    pthread_cond_broadcast(&peer->arrival);
    pthread_mutex_unlock(&peer->lock);
}

static void mark_closed(Peer *peer) {
    pthread_mutex_lock(&peer->lock);
    peer->is_closed = true;
    pthread_cond_broadcast(&peer->arrival);
    pthread_mutex_unlock(&peer->lock);
}

static void *read_messages(void *argument) {
    Peer *peer = argument;
    Header header;
    while (read_all(peer->socket, &header, sizeof header)) {
        Message *message = new_message(header);
        if (!read_all(peer->socket, message->content, header.bytes)) {
            free_message(message);
            break;
        }
        deliver(peer, message);
    }
    mark_closed(peer);
    return NULL;
}

// A rank is its own peer too, with the socket -1.
void open_peer(Peer *peer, int socket) {
    *peer = (Peer){.socket = socket};
    pthread_mutex_init(&peer->sending, NULL);
    pthread_mutex_init(&peer->lock, NULL);
    pthread_cond_init(&peer->arrival, NULL);
    if (socket >= 0) peer->reader = start_thread(read_messages, peer);
}

// Whoever waits for a message wakes up, at both ends.
void close_peer(Peer *peer) {
    mark_closed(peer);
    if (peer->socket < 0) return;
    shutdown(peer->socket, SHUT_RDWR);
    pthread_join(peer->reader, NULL);
    pthread_mutex_lock(&peer->sending);
    close(peer->socket);
    peer->socket = -1;
    pthread_mutex_unlock(&peer->sending);
}

// A peer that has gone is noticed only by waiting for it. It may have got all that it needed.
void send_message(Peer *peer, Header header, const void *content) {
    pthread_mutex_lock(&peer->sending);
    if (peer->socket < 0) {
        Message *message = new_message(header);
        if (header.bytes) memcpy(message->content, content, header.bytes);
        deliver(peer, message);
    } else if (write_all(peer->socket, &header, sizeof header)) {
        write_all(peer->socket, content, header.bytes);
    }
    pthread_mutex_unlock(&peer->sending);
}

static Message *take(Peer *peer, Channel channel, uint64_t number) {
    for (Message **link = &peer->inbox; *link; link = &(*link)->next) {
        Message *message = *link;
        if (message->header.channel == channel && message->header.number == number) {
            *link = message->next;
            return message;
        }
    }
    return NULL;
}

Message *receive_message(Peer *peer, Channel channel, uint64_t number) {
    pthread_mutex_lock(&peer->lock);
    Message *message = take(peer, channel, number);
    while (!message && !peer->is_closed) {
        pthread_cond_wait(&peer->arrival, &peer->lock);
        message = take(peer, channel, number);
    }
    pthread_mutex_unlock(&peer->lock);
    return message;
}
