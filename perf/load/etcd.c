/* Closed-loop puts to an etcd over gRPC, as its real clients send them: just enough HTTP/2. */
#include "load.h"

enum { DATA = 0, HEADERS = 1, SETTINGS = 4, PING = 6, WINDOW_UPDATE = 8, FRAME_HEAD = 9 };
enum { END_STREAM = 1, ACK = 1, END_HEADERS = 4, VALUE_BYTES = 256 };

/* In HPACK: POST, http, and then the path, authority and content type as literals. */
static const char PUT[] = "\x83\x86\x04\x14/etcdserverpb.KV/Put\x01\x04" "etcd"
                          "\x0f\x10\x10" "application/grpc";

struct client {
    int fd, stream, held, got_reply;
    double sent;
    unsigned char input[4096];
};

static char *frame(char *at, int type, int flags, int stream, const void *body, int length) {
    char head[FRAME_HEAD] = {0, length >> 8, length, type, flags};
    memcpy(head + 5, &(uint32_t){htonl(stream)}, 4);
    return mempcpy(mempcpy(at, head, FRAME_HEAD), body, length);
}

static void flush(struct client *client, char *end) {
    if (send(client->fd, buffer, end - buffer, 0) != end - buffer) err(1, "cannot send to etcd");
}

static void put(struct client *client) {
    /* gRPC's length prefix, and a PutRequest: field 1 is the key and field 2 the value. */
    char message[5 + 2 + 8 + 3 + VALUE_BYTES] = {0};
    memcpy(message + 1, &(uint32_t){htonl(sizeof message - 5)}, 4);
    sprintf(message + 5, "\x0a\x08key%05u\x12\x80\x02", client->fd % 100000u);
    client->stream += 2, client->got_reply = 0, client->sent = now();
    char *end = frame(buffer, HEADERS, END_HEADERS, client->stream, PUT, sizeof PUT - 1);
    flush(client, frame(end, DATA, END_STREAM, client->stream, message, sizeof message));
}

/* Returns 1 if the put is over. A put that failed ends with no DATA frame. */
static int receive(struct client *client) {
    unsigned char *input = client->input;
    ssize_t got = recv(client->fd, input + client->held, sizeof client->input - client->held, 0);
    if (got <= 0) errx(1, "etcd's connection ended");
    int over = 0, length;
    for (client->held += got; client->held >= FRAME_HEAD + (length = input[1] << 8 | input[2]);) {
        int type = input[3], flags = input[4];
        if ((type == SETTINGS || type == PING) && !(flags & ACK))
            flush(client, frame(buffer, type, ACK, 0, input + FRAME_HEAD, type == PING ? 8 : 0));
        client->got_reply |= type == DATA;
        over |= type == HEADERS && flags & END_STREAM;
        memmove(input, input + FRAME_HEAD + length, client->held -= FRAME_HEAD + length);
    }
    return over;
}

void put_to_etcd(void) {
    struct client *clients = calloc(connections, sizeof *clients);
    struct pollfd *polled = calloc(connections, sizeof *polled);
    for (int c = 0; c < connections; c++) {
        clients[c] = (struct client){.fd = dial(), .stream = -1};
        polled[c] = (struct pollfd){clients[c].fd, POLLIN, 0};
        char *end = stpcpy(buffer, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        end = frame(end, SETTINGS, 0, 0, "", 0);
        flush(&clients[c], frame(end, WINDOW_UPDATE, 0, 0, &(uint32_t){htonl(1 << 30)}, 4));
    }
    /* etcd tells gRPC from other requests only after the settings have been exchanged. */
    for (int c = 0; c < connections; c++) receive(&clients[c]), put(&clients[c]);
    for (double timed_from = now() + warmup; now() < timed_from + seconds;) {
        if (poll(polled, connections, PATIENCE_SECONDS * 1000) <= 0) errx(1, "etcd stalled");
        for (int c = 0; c < connections; c++) {
            if (!polled[c].revents || !receive(&clients[c])) continue;
            if (!clients[c].got_reply) errors++;
            else if (now() > timed_from) record(clients[c].sent);
            put(&clients[c]);
        }
    }
    report(seconds);
}
