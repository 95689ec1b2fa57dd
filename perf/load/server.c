/* The far end. A connection's first byte says what it is to be: 'S' a sink, 'D' a source, and
 * anything else an echo. */
#include "load.h"

static void watch(int epoll, int operation, int fd, int events, int tag) {
    epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.fd = tag}});
}

static int would_block(ssize_t result) { return result < 0 && errno == EAGAIN; }

static struct { char role; uint64_t swallowed; double reported; } served[MAX_FILES];

/* Returns 0 once the connection is over. */
static int answer(int epoll, int fd) {
    if (served[fd].role == 'D') {
        ssize_t sent = send(fd, request, CHUNK, MSG_DONTWAIT);
        return sent > 0 || would_block(sent);
    }
    ssize_t got = recv(fd, buffer, CHUNK, MSG_DONTWAIT);
    if (got <= 0) return would_block(got);
    if (!served[fd].role) served[fd].role = buffer[0] ? buffer[0] : 'E';
    if (served[fd].role == 'D') {
        watch(epoll, EPOLL_CTL_MOD, fd, EPOLLOUT, fd);
    } else if (served[fd].role == 'S') {
        /* The sink reports its own count and clock, so bytes that sit in buffers never count. */
        served[fd].swallowed += got;
        if (now() - served[fd].reported > 0.02) {
            double report[2] = {served[fd].reported = now(), served[fd].swallowed};
            return send(fd, report, sizeof report, 0) > 0;
        }
    } else {
        return send(fd, buffer, got, 0) == got;
    }
    return 1;
}

void serve(void) {
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), epoll = epoll_create1(0);
    enable(listener, SOL_SOCKET, SO_REUSEADDR);
    enable(listener, IPPROTO_TCP, TCP_NODELAY);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 4096)) err(1, "bind");
    watch(epoll, EPOLL_CTL_ADD, listener, EPOLLIN, listener);
    for (struct epoll_event ready[64];;) {
        for (int i = epoll_wait(epoll, ready, 64, -1) - 1; i >= 0; i--) {
            int fd = ready[i].data.fd;
            if (fd != listener) {
                if (!answer(epoll, fd)) close(fd);
            } else if ((fd = accept(listener, NULL, NULL)) >= 0) {
                memset(&served[fd], 0, sizeof *served);
                watch(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, fd);
            }
        }
    }
}
