// What zeromq's configure script would find on any current Linux.
#pragma once

#define HAVE_CLOCK_GETTIME 1
#define HAVE_FORK 1
#define ZMQ_HAVE_EVENTFD 1
#define ZMQ_HAVE_IFADDRS 1
#define ZMQ_HAVE_LINUX 1
#define ZMQ_HAVE_SOCK_CLOEXEC 1
#define ZMQ_HAVE_UIO 1
#define ZMQ_USE_EPOLL 1
