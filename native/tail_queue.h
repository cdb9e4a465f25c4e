/* Intrusive doubly linked lists, under the names that <sys/queue.h> gives them. musl has no such header. */
#pragma once

#define TAILQ_HEAD(name, type) struct name { struct type *first, *last; }
#define TAILQ_ENTRY(type) struct { struct type *next, *previous; }
#define TAILQ_INIT(list) ((list)->first = (list)->last = NULL)
#define TAILQ_FIRST(list) ((list)->first)
#define TAILQ_EMPTY(list) (!(list)->first)
#define TAILQ_FOREACH(item, list, links) for ((item) = (list)->first; (item); (item) = (item)->links.next)

#define TAILQ_INSERT_TAIL(list, item, links) do { \
    (item)->links.next = NULL; \
    (item)->links.previous = (list)->last; \
    *((list)->last ? &(list)->last->links.next : &(list)->first) = (item); \
    (list)->last = (item); \
} while (0)

#define TAILQ_REMOVE(list, item, links) do { \
    *((item)->links.previous ? &(item)->links.previous->links.next : &(list)->first) = (item)->links.next; \
    *((item)->links.next ? &(item)->links.next->links.previous : &(list)->last) = (item)->links.previous; \
} while (0)
