/* Files of checksummed records: batched append and sync, and a reader that steps over damage.
 *     file:    | "LEVERET\n" | version | CRC32C of both | record ... | end record | anything |
 *     record:  | head CRC | payload CRC | payload size | kind | marker (3 bytes) | payload |
 * The head CRC also covers the file's salt and the record's offset. So neither what a reused file
 * held before nor a record quoted in a message's body passes for a record.
 * The appender writes whole blocks, as O_DIRECT needs. It closes each write with an end record,
 * which the next write replaces. */
#pragma once
#include "disk.h"

/* python: begin */
enum { STORE_FORMAT_VERSION = 1, FILE_HEAD_SIZE = 16, STORED_HEAD_SIZE = 16 };

typedef enum {
    STORED_END,
    STORED_ENTRY,     /* An entry with its message embedded. */
    STORED_REFERENCE, /* An entry whose message is in an .rdq file. */
    STORED_BODY,
    STORED_SETTLE,
    STORED_RETURNS,
    STORED_DELETE,
    STORED_CHECKPOINT,
    STORED_DAMAGE,    /* Only from the reader: bytes that are no record. */
    STORED_UNREADABLE /* Only from the reader: see its `error`. */
} stored_kind;

typedef struct {
    const disk_calls *disk;
    int fd;
    int error; /* The first errno. Nothing reaches the file after it. */
    uint32_t salt;
    uint64_t size; /* Where the next record goes. */
    uint64_t buffer_offset;
    /* A sync is slower when the file has grown. So a small write that passes `prepared` is filled
     * up with zeros to `prepare_size`, for the next ones to overwrite. */
    uint64_t prepared, prepare_size;
    uint8_t *buffer;
} appender;

void appender_start(appender *a, const disk_calls *disk, int fd, uint32_t salt);
void appender_free(appender *a);
void appender_add(appender *a, stored_kind kind, const void *payload, size_t size);
int appender_write(appender *a); /* Both return `error`. */
int appender_sync(appender *a);

typedef struct {
    const disk_calls *disk;
    int fd;
    int error;
    uint32_t salt;
    uint64_t position, end;
    uint64_t window_offset, window_size, capacity;
    uint8_t *window;
} file_reader;

typedef struct {
    stored_kind kind;
    uint64_t offset, size;  /* The size is the payload's, or that of the damage. */
    const uint8_t *payload; /* Valid until the reader's next call. */
} stored_record;

/* `end` is at most the file's size, or the end of what was written to it. */
void file_reader_start(file_reader *r, const disk_calls *disk, int fd, uint32_t salt, uint64_t offset,
                       uint64_t end);
void file_reader_free(file_reader *r);
stored_kind file_reader_next(file_reader *r, stored_record *found);
/* Unchecked bytes, or NULL if the file does not have them. Valid until the reader's next call. */
const uint8_t *file_reader_view(file_reader *r, uint64_t offset, uint64_t size);
/* 0 if the file's head is damaged, or -errno. */
int64_t file_version(const disk_calls *disk, int fd);
/* python: end */

/* Adds a record whose payload is in two parts, and returns the payload's CRC. */
uint32_t appender_add_parts(appender *a, stored_kind kind, const void *first, size_t first_size,
                            const void *second, size_t second_size);
