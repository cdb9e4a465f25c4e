#include "record_file.h"

#include <stddef.h>

#include "crc32c.h"

#define BLOCK 4096u
#define BUFFER_SIZE (1280u << 10) /* A thousand messages of 1 KiB go out in one write. */
#define READ_AHEAD (128u << 10)
#define MARKER "\xe1\x7e\xa7"

typedef struct {
    char magic[8];
    uint32_t version, crc;
} file_head;

typedef struct {
    uint32_t head_crc, payload_crc, size;
    uint8_t kind, marker[3];
} stored_head;

_Static_assert(sizeof(file_head) == FILE_HEAD_SIZE && sizeof(stored_head) == STORED_HEAD_SIZE, "no padding");

static file_head file_head_for(uint32_t version) {
    file_head head = {.version = version};
    memcpy(head.magic, "LEVERET\n", sizeof head.magic);
    head.crc = crc32c(0, &head, offsetof(file_head, crc));
    return head;
}

int64_t file_version(const disk_calls *disk, int fd) {
    file_head found = {0};
    int64_t got = disk_read(disk, fd, &found, sizeof found, 0);
    if (got < 0) return got;
    file_head expected = file_head_for(found.version);
    return memcmp(&found, &expected, sizeof found) ? 0 : found.version;
}

static uint32_t head_crc(stored_head head, uint32_t salt, uint64_t offset) {
    head.head_crc = salt;
    uint64_t words[3] = {offset};
    memcpy(words + 1, &head, sizeof head);
    return crc32c(0, words, sizeof words);
}

static stored_head head_for(const appender *a, stored_kind kind, uint32_t payload_crc, size_t size) {
    stored_head head = {.payload_crc = payload_crc, .size = (uint32_t)size, .kind = (uint8_t)kind};
    memcpy(head.marker, MARKER, sizeof head.marker);
    head.head_crc = head_crc(head, a->salt, a->size);
    return head;
}

static void write_buffer(appender *a, size_t size) {
    if (!a->error) a->error = -a->disk->write(a->fd, a->buffer, size, a->buffer_offset);
}

static void put(appender *a, const void *data, size_t size) {
    for (const uint8_t *from = data; size;) {
        size_t used = a->size - a->buffer_offset, part = least(size, BUFFER_SIZE - used);
        memcpy(a->buffer + used, from, part);
        a->size += part;
        from += part;
        size -= part;
        if (used + part == BUFFER_SIZE) {
            write_buffer(a, BUFFER_SIZE);
            a->buffer_offset = a->size;
        }
    }
}

void appender_start(appender *a, const disk_calls *disk, int fd, uint32_t salt) {
    /* One block more, for an end record behind a nearly full buffer. */
    uint8_t *buffer = a->buffer ? a->buffer : or_die(aligned_alloc(BLOCK, BUFFER_SIZE + BLOCK));
    *a = (appender){.disk = disk, .fd = fd, .salt = salt, .buffer = buffer};
    file_head head = file_head_for(STORE_FORMAT_VERSION);
    put(a, &head, sizeof head);
}

void appender_free(appender *a) {
    free(a->buffer);
    a->buffer = NULL;
}

uint32_t appender_add_parts(appender *a, stored_kind kind, const void *first, size_t first_size,
                            const void *second, size_t second_size) {
    uint32_t crc = crc32c(crc32c(0, first, first_size), second, second_size);
    stored_head head = head_for(a, kind, crc, first_size + second_size);
    put(a, &head, sizeof head);
    put(a, first, first_size);
    put(a, second, second_size);
    return crc;
}

void appender_add(appender *a, stored_kind kind, const void *payload, size_t size) {
    appender_add_parts(a, kind, payload, size, NULL, 0);
}

int appender_write(appender *a) {
    stored_head end = head_for(a, STORED_END, 0, 0);
    size_t used = a->size - a->buffer_offset, padded = (used + sizeof end + BLOCK - 1) / BLOCK * BLOCK;
    if (a->buffer_offset + padded > a->prepared && padded <= a->prepare_size / 4)
        padded = least(a->prepare_size, BUFFER_SIZE) / BLOCK * BLOCK;
    a->prepared = most(a->prepared, a->buffer_offset + padded);
    memset(store_bytes(a->buffer + used, &end, sizeof end), 0, padded - used - sizeof end);
    write_buffer(a, padded);
    size_t finished = used / BLOCK * BLOCK;
    memmove(a->buffer, a->buffer + finished, used - finished);
    a->buffer_offset += finished;
    return a->error;
}

int appender_sync(appender *a) {
    if (!a->error) a->error = -a->disk->sync(a->fd);
    return a->error;
}

void file_reader_start(file_reader *r, const disk_calls *disk, int fd, uint32_t salt, uint64_t offset,
                       uint64_t end) {
    *r = (file_reader){.disk = disk, .fd = fd, .salt = salt, .position = least(offset, end), .end = end};
}

void file_reader_free(file_reader *r) {
    free(r->window);
    r->window = NULL;
    r->capacity = r->window_size = 0;
}

const uint8_t *file_reader_view(file_reader *r, uint64_t offset, uint64_t size) {
    if (r->error || offset > r->end || size > r->end - offset) return NULL;
    if (offset < r->window_offset || offset + size > r->window_offset + r->window_size) {
        uint64_t wanted = least(most(size, READ_AHEAD), r->end - offset);
        if (wanted > r->capacity) {
            free(r->window);
            r->window = or_die(malloc(r->capacity = wanted));
        }
        int64_t got = disk_read(r->disk, r->fd, r->window, wanted, offset);
        if (got < 0) r->error = (int)-got;
        r->window_offset = offset;
        r->window_size = got < 0 ? 0 : (uint64_t)got;
        if (r->window_size < size) return NULL;
    }
    return r->window + (offset - r->window_offset);
}

static bool is_head(const file_reader *r, const uint8_t *at, uint64_t offset, stored_head *head) {
    memcpy(head, at, sizeof *head);
    return !memcmp(head->marker, MARKER, sizeof head->marker) && head->kind < STORED_DAMAGE &&
           head->head_crc == head_crc(*head, r->salt, offset);
}

static uint64_t next_head(file_reader *r, uint64_t offset) {
    stored_head head;
    for (const uint8_t *at; (at = file_reader_view(r, offset, sizeof head)); offset++)
        if (is_head(r, at, offset, &head)) return offset;
    return r->end;
}

stored_kind file_reader_next(file_reader *r, stored_record *found) {
    uint64_t offset = r->position;
    *found = (stored_record){.kind = STORED_END, .offset = offset};
    if (offset == r->end) return found->kind;
    stored_head head;
    const uint8_t *at = file_reader_view(r, offset, sizeof head);
    if (at && is_head(r, at, offset, &head)) {
        if (head.kind == STORED_END) return found->kind;
        r->position = least(offset + sizeof head + head.size, r->end);
        at = file_reader_view(r, offset, sizeof head + head.size);
        if (at && crc32c(0, at + sizeof head, head.size) == head.payload_crc) {
            *found = (stored_record){(stored_kind)head.kind, offset, head.size, at + sizeof head};
            return found->kind;
        }
    } else {
        r->position = next_head(r, offset + 1);
    }
    found->size = r->position - offset;
    return found->kind = r->error ? STORED_UNREADABLE : STORED_DAMAGE;
}
