#include "link.h"

#include <sys/socket.h>
#include <unistd.h>

#define KEEP_SIZE_MIN 256 /* Copying a smaller message again is as cheap as remembering it. */

bool link_attach(record_link *l, void *memory, size_t size, bool first, int socket, uint64_t source, batch *received) {
    uint8_t *halves[2] = {memory, (uint8_t *)memory + size / 2};
    l->socket = socket;
    l->source = source;
    l->received = received;
    l->turn = 1;
    return ring_attach(&l->out, halves[!first], size / 2, true) && ring_attach(&l->in, halves[first], size / 2, false);
}

static void forget(record_link *l) {
    while (l->kept_count) {
        message **slot = &l->kept[l->kept_slots[--l->kept_count]];
        message_release(*slot);
        *slot = NULL;
    }
}

void link_detach(record_link *l) {
    forget(l);
    output_consume(&l->backlog, UINT64_MAX);
    batch_free(&l->in_transit);
    batch_free(&l->entries);
    message_release(l->message);
    free(l->payload);
}

static inline void put(record_link *l, const void *data, size_t size, message *owner) {
    size_t done = 0;
    if (!l->backlog.size) {
        if (l->out.available < size) ring_look(&l->out);
        done = ring_write(&l->out, data, size);
    }
    if (done < size) output_add(&l->backlog, (const uint8_t *)data + done, size - done, owner);
}

/* One byte, and room for one descriptor. */
typedef struct {
    struct msghdr head;
    struct iovec data;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} datagram;

static struct cmsghdr *start_datagram(datagram *d) {
    *d = (datagram){.data = {&d->byte, 1}};
    d->head = (struct msghdr){.msg_iov = &d->data, .msg_iovlen = 1, .msg_control = d->control,
                              .msg_controllen = CMSG_LEN(sizeof(int))};
    return (struct cmsghdr *)d->control;
}

static bool send_file(int socket, message *m) {
    int file = socket < 0 ? -1 : message_lend(m);
    if (file < 0) return false;
    datagram d;
    struct cmsghdr *rights = start_datagram(&d);
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &file, sizeof file);
    bool is_sent = sendmsg(socket, &d.head, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
    close(file);
    return is_sent;
}

/* -1 if there is none. */
static int receive_file(int socket) {
    datagram d;
    struct cmsghdr *rights = start_datagram(&d);
    int file = -1;
    if (recvmsg(socket, &d.head, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) == 1 && rights->cmsg_type == SCM_RIGHTS)
        memcpy(&file, CMSG_DATA(rights), sizeof file);
    return file;
}

static carry choose_carry(record_link *l, const message *m, size_t slot) {
    if (message_size(&m->head) < KEEP_SIZE_MIN) return CARRY_PLAIN;
    if (l->sent_turns[slot] == l->turn && l->sent_ids[slot] == m->head.id) return CARRY_REPEAT;
    if (m->references == 1) return CARRY_PLAIN;
    l->sent_turns[slot] = l->turn;
    l->sent_ids[slot] = m->head.id;
    l->sent_to_keep = true;
    return CARRY_AND_KEEP;
}

/* Takes over the entry's reference. */
static inline void put_entry(record_link *l, const entry *e) {
    message *m = e->message;
    size_t slot = m->head.id % LINK_SLOTS, size = message_size(&m->head);
    carry way = choose_carry(l, m, slot);
    bool as_file = size >= message_huge_size && way != CARRY_REPEAT && send_file(l->socket, m);
    if (as_file) way = way == CARRY_PLAIN ? CARRY_FILE : CARRY_FILE_AND_KEEP;
    entry_head head = {e->index, e->tag, e->enqueued_ms, e->epoch, e->returns, e->flags, (uint8_t)way, slot};
    put(l, &head, sizeof head, NULL);
    if (way != CARRY_REPEAT) put(l, &m->head, sizeof m->head + (as_file ? 0 : size), m);
    if (as_file) batch_push(&l->in_transit, &(entry){.message = m, .index = l->out.position + l->backlog.size});
    else message_release(m);
}

bool link_send(record_link *l, record_head record, const void *payload, batch *entries) {
    if (entries) batch_squeeze(entries);
    record.count = entries ? entries->count : 0;
    for (uint64_t i = 0; i < record.count; i++)
        if (!batch_slot(entries, i)->message) return false;
    put(l, &record, sizeof record, NULL);
    put(l, payload, record.payload_size, NULL);
    for (uint64_t i = 0; i < record.count; i++) put_entry(l, batch_slot(entries, i));
    if (entries) batch_forget(entries, record.count);
    return true;
}

static bool has_arrived(record_link *l) {
    ring *out = &l->out;
    return l->in_transit.count && batch_slot(&l->in_transit, 0)->index + out->capacity <= out->position + ring_look(out);
}

bool link_flush(record_link *l) {
    while (has_arrived(l)) batch_drop(&l->in_transit, 1);
    if (l->sent_to_keep) {
        link_send(l, (record_head){.operation = LINK_FORGET}, NULL, NULL);
        l->sent_to_keep = false;
        l->turn++;
    }
    for (struct iovec piece; l->backlog.size && ring_look(&l->out) && output_peek(&l->backlog, &piece, 1);)
        output_consume(&l->backlog, ring_write(&l->out, piece.iov_base, piece.iov_len));
    return ring_publish(&l->out);
}

/* True once the part is whole. */
static inline bool fill(record_link *l, void *part, size_t size) {
    if (size) l->filled += ring_read(&l->in, (uint8_t *)part + l->filled, size - l->filled);
    if (l->filled < size) return false;
    l->filled = 0;
    return true;
}

static link_stage after_part(record_link *l, events *found) {
    if (l->entries.count < l->record.count) return AT_ENTRY;
    bool joins = l->record.operation == l->joinable && l->record.count && !l->record.b;
    event *e = joins ? events_last(found, l->joinable, l->source, l->record.a) : NULL;
    if (!e || !e->count || e->b) e = events_add(found, l->record.operation, l->source);
    e->a = l->record.a, e->b = l->record.b, e->c = l->record.c, e->d = l->record.d;
    e->count += l->record.count;
    events_attach(found, l->payload, l->record.payload_size);
    free(l->payload);
    l->payload = NULL;
    if (l->record.count) batch_move(l->received, &l->entries, UINT64_MAX);
    return AT_RECORD;
}

static link_stage after_message(record_link *l, events *found, message *m) {
    const entry_head *head = &l->entry;
    entry e = {.index = head->index, .tag = head->tag, .enqueued_ms = head->enqueued_ms, .epoch = head->epoch,
               .returns = head->returns, .flags = head->flags & (ENTRY_HOLE - 1)};
    entry_attach(&e, m);
    batch_push(&l->entries, &e);
    if (head->carry == CARRY_AND_KEEP || head->carry == CARRY_FILE_AND_KEEP) {
        if (!l->kept[head->slot]) l->kept_slots[l->kept_count++] = (uint16_t)head->slot;
        message_release(l->kept[head->slot]);
        l->kept[head->slot] = message_share(m);
    }
    l->message = NULL;
    return after_part(l, found);
}

static link_stage after_message_head(record_link *l, events *found) {
    if (l->entry.carry < CARRY_FILE) return (l->message = message_new(&l->head)) ? AT_MESSAGE : AT_FAULT;
    int file = receive_file(l->socket);
    message *m = file < 0 ? NULL : message_borrow(&l->head, file);
    return m ? after_message(l, found, m) : AT_FAULT;
}

/* Returns false when it needs more bytes. */
static bool read_part(record_link *l, events *found) {
    switch (l->stage) {
    case AT_RECORD:
        if (!fill(l, &l->record, sizeof l->record)) return false;
        if (l->record.operation == LINK_FORGET) {
            forget(l);
        } else if (l->record.operation < EVENT_FIRST_RECORD || l->record.payload_size > LINK_PAYLOAD_MAX) {
            l->stage = AT_FAULT;
        } else {
            if (l->record.payload_size) l->payload = or_die(malloc(l->record.payload_size));
            l->stage = AT_PAYLOAD;
        }
        return true;
    case AT_PAYLOAD:
        if (!fill(l, l->payload, l->record.payload_size)) return false;
        l->stage = after_part(l, found);
        return true;
    case AT_ENTRY:
        if (!fill(l, &l->entry, sizeof l->entry)) return false;
        if (l->entry.slot >= LINK_SLOTS || l->entry.carry > CARRY_FILE_AND_KEEP) l->stage = AT_FAULT;
        else if (l->entry.carry != CARRY_REPEAT) l->stage = AT_MESSAGE_HEAD;
        else if (!l->kept[l->entry.slot]) l->stage = AT_FAULT;
        else l->stage = after_message(l, found, message_share(l->kept[l->entry.slot]));
        return true;
    case AT_MESSAGE_HEAD:
        if (!fill(l, &l->head, sizeof l->head)) return false;
        l->stage = after_message_head(l, found);
        return true;
    case AT_MESSAGE:
        if (!fill(l, l->message->bytes, message_size(&l->head))) return false;
        l->stage = after_message(l, found, l->message);
        return true;
    default:
        events_add(found, EVENT_LINK_BROKEN, l->source);
        return false;
    }
}

bool link_receive(record_link *l, events *found) {
    if (!ring_look(&l->in)) return false;
    while (read_part(l, found)) {}
    return ring_publish(&l->in);
}

bool link_has_work(record_link *l) {
    return ring_look(&l->in) || (l->backlog.size && ring_look(&l->out)) || has_arrived(l);
}

bool link_sleep(record_link *l) {
    ring_sleep(&l->in);
    if (link_is_sending(l)) ring_sleep(&l->out);
    return !link_has_work(l);
}

void link_wake(record_link *l) {
    ring_wake(&l->in);
    ring_wake(&l->out);
}
