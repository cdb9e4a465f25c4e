/* One client's socket: reads into its scanner, and writes its output.
 * A filtered socket (TLS, the PROXY protocol) passes its bytes through Python both ways:
 *     socket -> EVENT_FILTER_IN -> client_feed -> scanner
 *     plain -> EVENT_FILTER_OUT -> client_write_wire -> socket */
#pragma once
#include "poller.h"
#include "scanner.h"

/* python: begin */
typedef struct client client;
typedef struct {
    uint64_t bytes_in, bytes_out, reads, writes;
} client_counters;

/* Takes over `s`, which is NULL for a socket whose bytes only Python reads, through the filter.
 * The caller keeps `fd` and `published` until after client_close. NULL with errno on failure. */
client *client_open(poller *p, int fd, uint64_t source, scanner *s, batch *published);
void client_close(client *c);
scanner *client_scanner(client *c);
uint64_t client_unfinished_size(const client *c); /* Only with a scanner. */
client_counters *client_count(client *c);
uint64_t client_backlog(const client *c);

void client_pause(client *c, bool paused);
void client_watch_drain(client *c, uint64_t backlog); /* Asks for one EVENT_DRAINED. */
void client_finish(client *c); /* Sends what waits and then a FIN, and ignores what comes. */

const uint8_t *client_unscanned(const client *c, size_t *size); /* The start of a frame. */

void client_filter(client *c, bool filtered);
void client_feed(client *c, const char *data, size_t size);
void client_write_wire(client *c, const char *data, size_t size);

void client_write(client *c, const char *data, size_t size);
/* python: end */

struct client {
    watched watched;
    poller *poller;
    scanner *scanner;
    client_counters counters;
    uint8_t *unscanned;
    size_t unscanned_size;
    output plain, wire; /* Only a filtered socket uses `plain`. */
    uint64_t drain_mark, served_in_poll;
    uint32_t interest;
    bool paused, filtered, full, broken, hung_up, closed, finishing, watches_drain, is_due, is_dirty;
    TAILQ_ENTRY(client) due, dirty;
};

output *client_output(client *c); /* For an encoder to write to. */

/* The poller calls these. The second returns how much it read. */
void client_serve_due(client *c);
size_t client_serve_ready(client *c, uint32_t ready);
void client_flush(client *c);
