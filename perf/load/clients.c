/* The kinds of load that go to the far end in server.c. */
#include "load.h"

static int echo(int fd) {
    return send(fd, request, size, 0) == size && recv(fd, buffer, size, MSG_WAITALL) == size &&
           !memcmp(buffer, request, size);
}

static int dial_and_echo(void) {
    int fd = dial();
    if (fd < 0 || !echo(fd)) err(1, "no echo from port %d", ntohs(address.sin_port));
    return fd;
}

/* Closed loop: the next request leaves when the answer is in. */
void pingpong(void) {
    int fd = dial_and_echo();
    for (double start = now(), sent; (sent = now()) < start + warmup + seconds;) {
        if (!echo(fd)) err(1, "the echo broke off");
        if (sent >= start + warmup) record(sent);
    }
    report(seconds);
}

/* Open loop: request k is due at k / rate on connection k % connections, and is timed from then.
 * A request that is never answered is an error. */
void heartbeat(void) {
    struct pollfd *polled = calloc(connections, sizeof *polled);
    long *received = calloc(connections, sizeof *received);
    for (int c = 0; c < connections; c++) polled[c] = (struct pollfd){dial_and_echo(), POLLIN, 0};
    long total = (warmup + seconds) * rate, untimed = warmup * rate, sent = 0;
    double start = now(), give_up = start + warmup + seconds + PATIENCE_SECONDS;
    for (int open = connections; open && sample_count < total - untimed && now() < give_up;) {
        for (; sent < total && start + sent / rate <= now(); sent++)
            send(polled[sent % connections].fd, request, size, 0);
        double wait = (sent < total ? start + sent / rate : give_up) - now();
        if (wait < 0) wait = 0;
        ppoll(polled, connections, &(struct timespec){wait, (wait - (long)wait) * 1e9}, NULL);
        for (int c = 0; c < connections; c++) {
            if (!polled[c].revents) continue;
            ssize_t got = recv(polled[c].fd, buffer, CHUNK, 0);
            if (got <= 0) {
                polled[c].fd = -1, open--;
                continue;
            }
            for (long n = received[c] / size; n < (received[c] + got) / size; n++)
                if (n * connections + c >= untimed) record(start + (n * connections + c) / rate);
            received[c] += got;
        }
    }
    errors = total - untimed - sample_count;
    report(seconds);
}

/* One connection after another, each timed from connect() to its first reply. With rate=R they
 * start no faster than that. */
void churn(void) {
    double start = now(), began;
    for (long n = 0; now() < start + seconds; n++) {
        if (start + n / rate > now()) usleep((start + n / rate - now()) * 1e6 + 1);
        began = now();
        int fd = dial();
        if (fd >= 0 && echo(fd)) record(began);
        else errors++;
        close(fd);
    }
    report(now() - start);
}

void bulk(char role) {
    int fd = dial();
    if (fd < 0 || send(fd, &role, 1, 0) != 1) err(1, "cannot start the transfer");
    double start = now(), first[2] = {0}, last[2] = {0}; /* the receiver's clock and count */
    while (now() < start + warmup + seconds) {
        struct pollfd ready = {fd, role == 'S' ? POLLIN | POLLOUT : POLLIN, 0};
        if (poll(&ready, 1, PATIENCE_SECONDS * 1000) <= 0) errx(1, "the transfer stalled");
        if (ready.revents & POLLOUT) send(fd, request, CHUNK, MSG_DONTWAIT);
        if (!(ready.revents & ~POLLOUT)) continue;
        ssize_t got = role == 'S' ? recv(fd, last, sizeof last, MSG_WAITALL)
                                  : recv(fd, buffer, CHUNK, 0);
        if (got <= 0) err(1, "the transfer broke off");
        if (role == 'D') last[0] = now(), last[1] += got;
        if (!first[0] || now() < start + warmup) memcpy(first, last, sizeof last);
    }
    if (last[0] == first[0]) errx(1, "nothing arrived after the warm-up");
    /* A reset, so that what is still buffered does not drain into the next measurement. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    printf("{\"mbit_per_s\": %f}\n", (last[1] - first[1]) * 8 / 1e6 / (last[0] - first[0]));
}

/* Opens the connections, echoes once on each, says so, and holds them idle. */
void hold(void) {
    for (int c = 0; c < connections; c++) dial_and_echo();
    printf("{\"held\": %d}\n", connections);
    fflush(stdout);
    sleep(seconds);
}
