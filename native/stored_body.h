/* Large messages in .rdq files. A record's payload is the message's head and bytes.
 * The window remembers where recent messages went, by id, so that the same message in another queue
 * becomes another reference to one copy. The newest messages also stay in it, as a cache. */
#pragma once
#include "stored_entry.h"

/* python: begin */
typedef struct body_window body_window;

body_window *body_window_new(void);
void body_window_free(body_window *w);
void body_window_forget(body_window *w, uint64_t file);
void body_window_drop_cache(body_window *w);

bool bodies_any(batch *b, uint64_t size_min); /* Whether an embedded message is at least so large. */
/* Copies entries from `position` on, with references in place of messages of at least `size_min`.
 * Stops at a message that has to be written when `a` is NULL or has reached `file_size`, and
 * returns the position that it got to. */
uint64_t bodies_store(body_window *w, appender *a, uint64_t file, uint64_t file_size, uint64_t size_min,
                      batch *to, batch *from, uint64_t position);
/* Replaces references to `file` by their messages; fd < 0 means that the file is gone. Entries
 * whose message is damaged move to `lost`. Returns an errno. */
int bodies_load(body_window *w, const disk_calls *disk, int fd, uint64_t file, batch *b, batch *lost);

typedef struct {
    uint64_t key, bytes;
} body_use;
/* Both need room for one use an entry, and return how many they wrote, in order of key. */
uint64_t bodies_by_file(batch *b, body_use *uses); /* A shared record counts for each reference. */
uint64_t bodies_by_offset(batch *b, uint64_t file, body_use *uses);
/* Copies entries that refer to `file`, up to about `size` bytes of messages. */
void bodies_select(batch *to, batch *from, uint64_t file, uint64_t size);
/* Copies the entries whose message would lie in `file` beyond its first `size` bytes. */
void bodies_select_beyond(batch *to, batch *from, uint64_t file, uint64_t size);
/* python: end */
