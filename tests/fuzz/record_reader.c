/* The store's readers must survive any file, return only what was written, and lose only what was hit.
 * A fuzzer cannot guess checksums, so the input says what to write and then what to damage. */
#include "composing.h"
#include "index_set.h"
#include "input.h"
#include "stored_body.h"

#define FILE_SIZE_MAX 65536
#define RECORDS_MAX 32
#define SALT 7
#define SPAN 256

static uint8_t file[FILE_SIZE_MAX], intact[FILE_SIZE_MAX];
static uint64_t file_size;

static int64_t read_file(int fd, void *into, size_t size, uint64_t offset) {
    (void)fd;
    if (offset >= file_size) return 0;
    size = least(size, file_size - offset);
    memcpy(into, file + offset, size);
    return (int64_t)size;
}

static int write_file(int fd, const void *data, size_t size, uint64_t offset) {
    (void)fd;
    REQUIRE(offset + size <= sizeof file);
    memcpy(file + offset, data, size);
    file_size = most(file_size, offset + size);
    return 0;
}

static const disk_calls disk = {read_file, write_file, NULL, false};

/* Arbitrary payloads under any kind, or real entries, embedded or with their bodies in this same file. */
static void write_records(appender *a, body_window *window, input *in) {
    for (uint64_t count = take_number(in, 1) % RECORDS_MAX; count--;) {
        uint64_t choice = take_number(in, 1);
        const uint8_t *bytes;
        size_t size = take_bytes(in, take_number(in, 1), &bytes);
        if (choice & 8) {
            batch entries = {0}, referring = {0};
            REQUIRE(batch_add(&entries, "\0\0", 2, "\0\0", 2, (const char *)bytes, size, 0));
            batch_stamp(&entries, take_number(in, 1), 0, 0);
            bodies_store(window, a, 1, UINT64_MAX, choice & 16 ? 0 : UINT64_MAX, &referring, &entries, 0);
            stored_append(a, choice & 1, &referring);
            batch_free(&entries);
            batch_free(&referring);
        } else {
            appender_add(a, (stored_kind)(1 + choice % STORED_CHECKPOINT), bytes, size);
        }
        if (choice & 32) REQUIRE(!appender_write(a));
    }
    REQUIRE(!appender_write(a));
    body_window_drop_cache(window);
}

static void damage(input *in, uint64_t written) {
    for (uint64_t count = take_number(in, 1) % 4; count--;) {
        const uint8_t *bytes;
        uint64_t offset = take_number(in, 2) % (written + STORED_HEAD_SIZE), wanted = take_number(in, 1);
        size_t size = take_bytes(in, wanted, &bytes);
        /* XOR, because the fuzzer learns checksums from comparisons and would write valid records. */
        for (size_t i = 0; i < size; i++) file[offset + i] ^= bytes[i];
        if (!wanted) file_size = least(file_size, offset);
    }
}

static size_t list_records(stored_record *records) {
    file_reader r;
    size_t count = 0;
    file_reader_start(&r, &disk, 0, SALT, FILE_HEAD_SIZE, file_size);
    for (stored_record found; file_reader_next(&r, &found) != STORED_END;) {
        REQUIRE(r.position > found.offset && r.position <= file_size);
        if (found.kind == STORED_DAMAGE) continue;
        REQUIRE(count < 2 * RECORDS_MAX && !memcmp(found.payload, file + found.offset + STORED_HEAD_SIZE, found.size));
        records[count++] = found;
    }
    file_reader_free(&r);
    return count;
}

static void compare(const stored_record *written, size_t written_count) {
    stored_record found[2 * RECORDS_MAX];
    size_t found_count = list_records(found), matched = 0;
    for (const stored_record *w = written; w < written + written_count; w++) {
        uint64_t size = STORED_HEAD_SIZE + w->size;
        if (w->offset + size > file_size || memcmp(file + w->offset, intact + w->offset, size)) continue;
        REQUIRE(matched < found_count);
        REQUIRE(found[matched].offset == w->offset && found[matched].size == w->size && found[matched].kind == w->kind);
        matched++;
    }
    REQUIRE(matched == found_count);
}

static void load_bodies(body_window *window, batch *entries) {
    body_use uses[2 * RECORDS_MAX];
    batch lost = {0};
    uint64_t count = entries->count;
    REQUIRE(bodies_by_file(entries, uses) <= count && bodies_by_offset(entries, 1, uses) <= count);
    if (entries->size < 1u << 20) REQUIRE(!bodies_load(window, &disk, 0, 1, entries, &lost));
    REQUIRE(entries->count + lost.count == count);
    batch_free(&lost);
    batch_free(entries);
}

static void read_as_journal(body_window *window) {
    file_reader r;
    stored_record found;
    batch entries = {0};
    file_reader_start(&r, &disk, 0, SALT, FILE_HEAD_SIZE, file_size);
    for (uint64_t log; stored_read_run(&r, &found, &entries, &log, SPAN / 2, 1000) != STORED_END;) {
        REQUIRE((found.kind == STORED_ENTRY) == (entries.count > 0));
        load_bodies(window, &entries);
    }
    file_reader_free(&r);
}

static void read_as_chunk(body_window *window, input *in) {
    uint8_t live[SPAN / 8], returns[2 * SPAN] = {0};
    memset(live, 0xff, sizeof live);
    chunk_query query = {.first = take_number(in, 1), .live = live, .returns = returns};
    query.end = query.first + SPAN;
    query.from = take_number(in, 1);
    query.until = ~take_number(in, 8);
    query.count = 255 - take_number(in, 1);
    query.size = 65535 - take_number(in, 2);
    mask_clear(live, query.first, query.end, (const char *)in->at, in->left);
    returns_set_table((const char *)in->at, in->left, returns, query.first, query.end);

    file_reader r;
    batch entries = {0};
    file_reader_start(&r, &disk, 0, SALT, FILE_HEAD_SIZE, sizeof file);
    stored_read_chunk(&r, &query, &entries);
    REQUIRE(entries.count <= query.count);
    uint64_t *ranges = memcpy(or_die(malloc(in->left + 1)), in->at, in->left);
    pairs_sort(ranges, in->left / 16);
    size_t joined = ranges_join(ranges, in->left / 16);
    for (size_t at = 1; at < 2 * joined; at++) REQUIRE(ranges[at - 1] < ranges[at]);
    for (uint64_t i = 0; i < entries.count; i++) {
        uint64_t index = batch_at(&entries, i)->index;
        REQUIRE(index >= query.from && index < query.until);
        for (size_t at = 0; at < joined; at++) REQUIRE(index < ranges[2 * at] || index >= ranges[2 * at + 1]);
    }
    free(ranges);
    load_bodies(window, &entries);
    file_reader_free(&r);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static appender a;
    static body_window *window;
    if (!window) window = body_window_new();
    input in = {data, size};
    stored_record written[2 * RECORDS_MAX];
    file_size = 0;
    appender_start(&a, &disk, 0, SALT);
    write_records(&a, window, &in);
    size_t written_count = list_records(written);
    memcpy(intact, file, file_size);

    damage(&in, a.size);
    REQUIRE(file_version(&disk, 0) >= 0);
    compare(written, written_count);
    read_as_journal(window);
    read_as_chunk(window, &in);
    REQUIRE(message_memory() == 0);
    return 0;
}
