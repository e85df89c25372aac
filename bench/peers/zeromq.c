// ZeroMQ's round trip and stream, between two DEALER sockets.
//
//   zeromq echo|sink ENDPOINT SIZE SECONDS    serves until it is killed
//   zeromq ping ENDPOINT SIZE SECONDS         prints the median round trip in microseconds
//   zeromq stream ENDPOINT SIZE SECONDS       prints the messages a second that the sink confirmed
//
// Nothing is copied into or out of a message. A warm-up of a fifth of the time comes first.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

enum {
    MOST_ROUND_TRIPS = 1 << 24,
    BYTES_PER_CLOCK_READ = 1 << 16,
    QUEUED_BYTES = 32 << 20,
    BATCH_BYTES = 1 << 16,
    // ZMQ_IN_BATCH_SIZE and ZMQ_OUT_BATCH_SIZE, which the header hides as drafts.
    IN_BATCH_SIZE = 101,
    OUT_BATCH_SIZE = 102,
};

static void require(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "zeromq: %s (last error: %s)\n", otherwise, zmq_strerror(zmq_errno()));
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static size_t receive(void *socket, zmq_msg_t *message) {
    require(zmq_msg_recv(message, socket, 0) >= 0, "cannot receive");
    return zmq_msg_size(message);
}

static void send_in_place(void *socket, const char *body, size_t size) {
    require(zmq_send_const(socket, body, size, 0) >= 0, "cannot send");
}

static void echo(void *socket, zmq_msg_t *message) {
    for (;;) {
        receive(socket, message);
        require(zmq_msg_send(message, socket, 0) >= 0, "cannot send");
    }
}

// An empty message asks how many bytes have come since the last one.
static void sink(void *socket, zmq_msg_t *message) {
    for (;;) {
        uint64_t bytes = 0;
        for (size_t size; (size = receive(socket, message)) > 0;) bytes += size;
        require(zmq_send(socket, &bytes, sizeof bytes, 0) >= 0, "cannot send");
    }
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double ping(void *socket, zmq_msg_t *reply, const char *body, size_t size, double seconds) {
    static double times[MOST_ROUND_TRIPS];
    size_t count = 0;
    double end = now() + seconds, back;
    do {
        double sent = now();
        send_in_place(socket, body, size);
        size_t echoed = receive(socket, reply);
        back = now();
        times[count++] = back - sent;
        require(echoed == size && !memcmp(zmq_msg_data(reply), body, size), "the echo differs");
    } while (back < end && count < MOST_ROUND_TRIPS);
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2] * 1e6;
}

static double stream(void *socket, zmq_msg_t *reply, const char *body, size_t size, double seconds) {
    size_t burst = BYTES_PER_CLOCK_READ / size + 1;
    uint64_t count = 0;
    double start = now();
    do {
        for (size_t sent = 0; sent < burst; sent++) send_in_place(socket, body, size);
        count += burst;
    } while (now() - start < seconds);
    send_in_place(socket, body, 0);
    uint64_t bytes = count * size;
    require(receive(socket, reply) == sizeof bytes &&
                !memcmp(zmq_msg_data(reply), &bytes, sizeof bytes),
            "the sink did not get every byte");
    return count / (now() - start);
}

// The I/O thread shares its core with the caller, so they should trade places seldom. The default
// of 1,000 messages is too short a queue for small ones, and a gigabyte of large ones.
static void tune_for_streaming(void *socket, size_t size) {
    int queued = QUEUED_BYTES / (size + sizeof(zmq_msg_t)) + 1, batch = BATCH_BYTES;
    require(zmq_setsockopt(socket, ZMQ_SNDHWM, &queued, sizeof queued) == 0 &&
                zmq_setsockopt(socket, ZMQ_RCVHWM, &queued, sizeof queued) == 0,
            "cannot set the high-water marks");
    // A library built without drafts refuses these, and keeps its 8 KiB.
    if (size < BATCH_BYTES) {
        zmq_setsockopt(socket, IN_BATCH_SIZE, &batch, sizeof batch);
        zmq_setsockopt(socket, OUT_BATCH_SIZE, &batch, sizeof batch);
    }
}

int main(int argc, char **argv) {
    const char *usage = "usage: zeromq echo|sink|ping|stream ENDPOINT SIZE SECONDS";
    require(argc == 5 && atol(argv[3]) > 0, usage);
    const char *role = argv[1], *endpoint = argv[2];
    size_t size = atol(argv[3]);
    double seconds = atof(argv[4]);
    int is_echo = !strcmp(role, "echo"), is_sink = !strcmp(role, "sink");
    int is_ping = !strcmp(role, "ping"), is_stream = !strcmp(role, "stream");
    require(is_echo || is_sink || is_ping || is_stream, usage);

    void *socket = zmq_socket(zmq_ctx_new(), ZMQ_DEALER);
    require(socket != NULL, "cannot make a socket");
    if (is_sink || is_stream) tune_for_streaming(socket, size);
    zmq_msg_t message;
    zmq_msg_init(&message);

    if (is_echo || is_sink) {
        require(zmq_bind(socket, endpoint) == 0, "cannot listen");
        (is_echo ? echo : sink)(socket, &message);
    }

    require(zmq_connect(socket, endpoint) == 0, "cannot connect");
    char *body = malloc(size);
    require(body != NULL, "out of memory");
    for (size_t at = 0; at < size; at++) body[at] = (char)(at % 251);
    (is_ping ? ping : stream)(socket, &message, body, size, seconds / 5);
    printf("%f\n", (is_ping ? ping : stream)(socket, &message, body, size, seconds));
    return 0;
}
