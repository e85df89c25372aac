// A TCP relay on loopback that delays every byte by the same time, in each direction.
//
//     relay PORT SERVER_PORT MICROSECONDS
//
// It keeps reading while earlier bytes wait, so the delay does not limit the rate. The bytes wait
// in a pipe and move by splice(2), which passes pages on without copying them.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// A pipe of this size has 256 slots, and a socket fills each with up to 32 KiB.
enum { PIPE_BYTES = 1 << 20, MAX_CHUNKS = 256, MAX_READ = 8 << 20 };
enum { SOCKET_BYTES = 4 << 20, BILLION = 1000000000 };

// The bytes of one read, and the time at which they may be sent on.
struct chunk {
    size_t bytes;
    int64_t due_ns;
};

// One direction of a connection. It owns both descriptors.
struct direction {
    int from, to;
};

static int64_t delay_ns;

static int checked(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * BILLION + now.tv_nsec;
}

// Returns when `from` has ended and all its bytes are sent, or when `to` has failed.
static void forward(int from, int to, const int pipe[2]) {
    struct chunk chunks[MAX_CHUNKS];
    size_t sent = 0, received = 0;
    bool has_ended = false;
    while (!has_ended || sent < received) {
        struct chunk *oldest = sent < received ? &chunks[sent % MAX_CHUNKS] : NULL;
        int64_t wait_ns = oldest ? oldest->due_ns - now_ns() : 0;
        bool is_due = oldest && wait_ns <= 0;
        struct pollfd room = {pipe[1], POLLOUT, 0};
        bool may_read = !has_ended && received - sent < MAX_CHUNKS && poll(&room, 1, 0) > 0;
        struct pollfd sockets[] = {{may_read ? from : -1, POLLIN, 0},
                                   {is_due ? to : -1, POLLOUT, 0}};
        struct timespec wait = {wait_ns / BILLION, wait_ns % BILLION};
        checked(ppoll(sockets, 2, wait_ns > 0 ? &wait : NULL, NULL), "ppoll");

        if (sockets[0].revents) {
            ssize_t bytes = splice(from, NULL, pipe[1], NULL, MAX_READ, SPLICE_F_NONBLOCK);
            if (bytes > 0)
                chunks[received++ % MAX_CHUNKS] = (struct chunk){bytes, now_ns() + delay_ns};
            else
                has_ended = bytes == 0 || errno != EAGAIN;
        }
        if (sockets[1].revents) {
            ssize_t bytes = splice(pipe[0], NULL, to, NULL, oldest->bytes, SPLICE_F_NONBLOCK);
            if (bytes < 0 && errno != EAGAIN)
                return;
            if (bytes > 0 && (oldest->bytes -= bytes) == 0)
                sent++;
        }
    }
}

static void *run_direction(void *argument) {
    struct direction *direction = argument;
    int pipe[2];
    checked(pipe2(pipe, O_NONBLOCK), "pipe");
    checked(fcntl(pipe[1], F_SETPIPE_SZ, PIPE_BYTES), "enlarging the pipe");
    forward(direction->from, direction->to, pipe);
    shutdown(direction->to, SHUT_WR);
    close(pipe[0]);
    close(pipe[1]);
    close(direction->from);
    close(direction->to);
    free(direction);
    return NULL;
}

static void start_direction(int from, int to) {
    checked(setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "TCP_NODELAY");
    // The relay's own sockets must not limit the rate, so they get large buffers and no pacing.
    checked(setsockopt(to, IPPROTO_TCP, TCP_CONGESTION, "reno", 4), "TCP_CONGESTION");
    checked(setsockopt(to, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BYTES}, sizeof(int)), "SO_RCVBUF");
    checked(setsockopt(to, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int)), "SO_SNDBUF");
    checked(fcntl(to, F_SETFL, O_NONBLOCK), "O_NONBLOCK");
    struct direction *direction = malloc(sizeof *direction);
    checked(direction ? 0 : -1, "malloc");
    *direction = (struct direction){checked(dup(from), "dup"), checked(dup(to), "dup")};
    pthread_t thread;
    errno = pthread_create(&thread, NULL, run_direction, direction);
    checked(-errno, "pthread_create");
    pthread_detach(thread);
}

static struct sockaddr_in loopback(const char *port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: relay PORT SERVER_PORT MICROSECONDS\n", stderr);
        return 2;
    }
    struct sockaddr_in own = loopback(argv[1]), target = loopback(argv[2]);
    delay_ns = atoll(argv[3]) * 1000;
    signal(SIGPIPE, SIG_IGN);
    // A network does not wait for a free core, so the relay runs first if it is allowed to.
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});
    prctl(PR_SET_TIMERSLACK, 1);

    int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(bind(listener, (struct sockaddr *)&own, sizeof own), "bind");
    checked(listen(listener, SOMAXCONN), "listen");
    for (;;) {
        int client = checked(accept(listener, NULL, NULL), "accept");
        int server = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
        if (connect(server, (struct sockaddr *)&target, sizeof target) == 0) {
            start_direction(client, server);
            start_direction(server, client);
        }
        close(client);
        close(server);
    }
}
