/* The link reader must survive anything in its ring and on its socket, and get exactly what a sound writer sent. */
#include "link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "composing.h"
#include "input.h"
#include "message_memory.h"

typedef struct {
    record_link writer, reader;
    batch received, unused;
    events found;
    uint32_t digest;
    bool is_broken;
} pair;

static uint32_t digest_record(uint32_t digest, record_head head, const uint8_t *payload, batch *entries) {
    digest = crc32c(crc32c(digest, &head, sizeof head), payload, head.payload_size);
    for (uint64_t i = 0; i < head.count; i++) {
        const entry *e = batch_at(entries, i);
        uint64_t fields[] = {e->index, e->tag, e->enqueued_ms, e->epoch, e->returns, e->flags, e->size};
        digest = digest_message(crc32c(digest, fields, sizeof fields), e->message);
    }
    return digest;
}

static void receive(pair *p) {
    link_receive(&p->reader, &p->found);
    for (uint64_t i = 0; i < p->found.count; i++) {
        const event *e = &p->found.items[i];
        p->is_broken |= e->kind == EVENT_LINK_BROKEN;
        REQUIRE(e->kind == EVENT_LINK_BROKEN || e->kind >= EVENT_FIRST_RECORD);
        REQUIRE(e->count <= p->received.count);
        record_head head = {(uint32_t)e->kind, (uint32_t)e->payload_size, e->count, e->a, e->b, e->c, e->d};
        const uint8_t *payload = e->payload_size ? p->found.payloads + e->payload_at : NULL;
        p->digest = digest_record(p->digest, head, payload, &p->received);
        batch_drop(&p->received, e->count);
    }
    REQUIRE(!p->received.count);
    events_clear(&p->found);
}

/* A file of any size, which may be sealed or not, or else a descriptor of something that is no file. */
static void send_any_file(pair *p, input *in) {
    uint64_t choice = take_number(in, 1);
    int file = choice % 8 ? memfd_create("garbage", MFD_ALLOW_SEALING) : dup(p->writer.socket);
    if (choice % 8) REQUIRE(!ftruncate(file, (off_t)take_number(in, 2)));
    if (choice & 8) fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    struct cmsghdr *rights = (struct cmsghdr *)control;
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &file, sizeof file);
    struct msghdr head = {.msg_iov = &(struct iovec){control, 1}, .msg_iovlen = 1, .msg_control = control,
                          .msg_controllen = choice & 16 ? 0 : sizeof control};
    sendmsg(p->writer.socket, &head, MSG_DONTWAIT);
    if (choice & 32) (void)!ftruncate(file, 0);
    close(file);
}

/* Arbitrary bytes, and now and then an arbitrary counter or file. */
static void write_garbage(pair *p, input *in) {
    ring *out = &p->writer.out;
    while (in->left && !p->is_broken) {
        const uint8_t *bytes;
        size_t wanted = take_number(in, 1);
        if (wanted == 0) atomic_store(&out->memory->head, take_number(in, 8));
        if (wanted == 1) atomic_store(&out->memory->tail, take_number(in, 8));
        if (wanted == 2) send_any_file(p, in);
        size_t size = take_bytes(in, least(wanted, ring_look(out)), &bytes);
        REQUIRE(ring_write(out, bytes, size) == size);
        ring_publish(out);
        receive(p);
    }
}

static void add_entry(batch *entries, batch *known, input *in) {
    static const char filler[3 * SPLICE_MIN] = "body";
    uint64_t choice = take_number(in, 1);
    if (choice % 2 && known->count) {
        batch_copy(entries, known, choice / 2 % known->count, 1);
    } else {
        REQUIRE(batch_add(entries, "\0\0", 2, "\0\0", 2, filler, take_number(in, 2) % sizeof filler, 0));
        /* Ids that are unique, and often share a slot. */
        batch_at(entries, entries->count - 1)->message->head.id = message_fresh_id() * LINK_SLOTS + choice / 32;
        if (choice & 2) batch_copy(known, entries, entries->count - 1, 1);
    }
    entry *e = batch_at(entries, entries->count - 1);
    e->index = e->tag = e->enqueued_ms = take_number(in, 1);
    e->flags = (uint8_t)(choice % ENTRY_HOLE);
}

static void write_records(pair *p, input *in) {
    batch entries = {0}, known = {0};
    uint32_t sent = 0;
    for (unsigned turns = 0; in->left && turns < 64; turns++) {
        uint64_t choice = take_number(in, 1);
        const uint8_t *payload;
        record_head head = {.operation = EVENT_FIRST_RECORD + (uint32_t)choice, .count = choice % 4, .a = choice};
        head.payload_size = (uint32_t)take_bytes(in, choice & 4 ? take_number(in, 1) : 0, &payload);
        while (entries.count < head.count) add_entry(&entries, &known, in);
        sent = digest_record(sent, head, payload, &entries);
        link_send(&p->writer, head, payload, &entries);
        bool sleeps = choice & 32 && link_sleep(&p->reader);
        bool wakes = choice & 8 && link_flush(&p->writer);
        REQUIRE(!sleeps || wakes == (ring_look(&p->reader.in) > 0));
        link_wake(&p->reader);
        if (choice & 16) receive(p);
    }
    do {
        link_flush(&p->writer);
        receive(p);
    } while (link_is_sending(&p->writer));
    REQUIRE(!p->is_broken && p->digest == sent);
    batch_free(&entries);
    batch_free(&known);
}

/* Among the lowest, where one that leaks would be. */
static int unused_descriptors(void) {
    struct pollfd all[32];
    int count = 0;
    for (int fd = 0; fd < 32; fd++) all[fd] = (struct pollfd){.fd = fd};
    while (poll(all, 32, 0) < 0) {}
    for (int fd = 0; fd < 32; fd++) count += all[fd].revents == POLLNVAL;
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    uint64_t options = take_number(&in, 1);
    size_t memory_size = 2 * (sizeof(ring_memory) + 64 * (1 + options / 2));
    void *memory = memset(or_die(aligned_alloc(64, memory_size)), 0, memory_size);
    pair *p = or_die(calloc(1, sizeof *p));
    /* Without sockets it is a link between nodes. */
    int sockets[2] = {-1, -1}, unused = unused_descriptors();
    if (take_number(&in, 1) % 4) REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    message_huge_size = 2 * SPLICE_MIN;
    REQUIRE(link_attach(&p->writer, memory, memory_size, true, sockets[0], 1, &p->unused));
    REQUIRE(link_attach(&p->reader, memory, memory_size, false, sockets[1], 2, &p->received));
    if (options % 2) write_records(p, &in);
    else write_garbage(p, &in);
    link_detach(&p->writer);
    link_detach(&p->reader);
    batch_free(&p->received);
    events_free(&p->found);
    free(p);
    free(memory);
    while (mappings_have_steps()) mappings_step();
    for (int i = 0; i < 2; i++) close(sockets[i]);
    REQUIRE(message_memory() == 0 && unused_descriptors() == unused);
    return 0;
}
