/* What the parts of the load generator share. It has no code in common with the product. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { CHUNK = 256 * 1024, MAX_FILES = 65536, MAX_SAMPLES = 4000000, PATIENCE_SECONDS = 20 };

extern char buffer[CHUNK], request[CHUNK];
extern double seconds, warmup, rate;
extern int sample_count, errors, connections, size;
extern struct sockaddr_in address;

int dial(void);
void record(double since);
void report(double elapsed);
void serve(void), pingpong(void), heartbeat(void), churn(void), bulk(char role), hold(void);
void put_to_etcd(void);

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static inline void enable(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}
