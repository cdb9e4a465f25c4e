"""Declares, binds and deletes, right and wrong, to be sent to two brokers.

A case is a list of steps. "@" in a name stands for a name of the case's own.
"""

import itertools
import struct

from pamqp.commands import Channel, Exchange, Queue

from broker.amqp import methods, tables

ELSEWHERE = "on another connection"


def typed(letter, encoded=b""):
    return tables.decode(b"\1a" + letter.encode() + encoded)["a"]


def step(method, **defaults):
    return lambda **fields: (method, defaults | fields)


queue = step(Queue.Declare, queue="@", durable=True)
exchange = step(Exchange.Declare, exchange="@", exchange_type="direct", durable=True)
bind = step(Queue.Bind, queue="@", exchange="@")
unbind = step(Queue.Unbind, queue="@", exchange="@")
join = step(Exchange.Bind, destination="@", source="amq.direct")
part = step(Exchange.Unbind, destination="@", source="amq.direct")
delete_queue = step(Queue.Delete, queue="@")
delete_exchange = step(Exchange.Delete, exchange="@")
purge = step(Queue.Purge, queue="@")

QUORUM = {"x-queue-type": "quorum"}
BAD_VALUES = {
    "negative": -1,
    "word": "word",
    "double": 1.5,
    "void": None,
    "array": [1],
    "table": {"a": 1},
    "binary": b"1",
    "timestamp": tables.timestamp(1),
}
EDGE_VALUES = {"zero": 0, "huge": 2**40, "bool": True, "empty": ""}
# Two values that each argument may have.
ARGUMENTS = {
    "x-expires": (600_000, 700_000),
    "x-message-ttl": (1, 2),
    "x-max-length": (1, 2),
    "x-max-length-bytes": (1, 2),
    "x-max-priority": (1, 2),
    "x-max-in-memory-length": (1, 2),
    "x-max-in-memory-bytes": (1, 2),
    "x-dead-letter-exchange": ("a", "é"),
    "x-dead-letter-routing-key": ("a", "b"),
    "x-dead-letter-strategy": ("at-most-once", "at-least-once"),
    "x-overflow": ("drop-head", "reject-publish"),
    "x-queue-mode": ("lazy", "default"),
    "x-queue-version": (2, 1),
    "x-single-active-consumer": (True, False),
    "x-quorum-initial-group-size": (1, 2),
    "x-delivery-limit": (1, 2),
    "x-consumer-timeout": (600_000, 700_000),
    "x-queue-leader-locator": ("balanced", "client-local"),
    "x-queue-master-locator": ("min-masters", "client-local"),
    "x-max-age": ("1D", "2D"),
    "x-stream-max-segment-size-bytes": (1000, 2000),
    "x-stream-filter-size-bytes": (16, 32),
    "x-initial-cluster-size": (1, 2),
    "x-unheard-of": (1, 2),
}


def _argument_cases():
    for (kind, base), (name, (one, other)) in itertools.product(
        {"classic": {}, "quorum": QUORUM}.items(), ARGUMENTS.items()
    ):
        if name == "x-dead-letter-routing-key":
            base = base | {"x-dead-letter-exchange": ""}
        given = queue(arguments=base | {name: one})
        # A quorum queue is slow to make, so it gets only what is mostly refused.
        for label, value in (BAD_VALUES | EDGE_VALUES if kind == "classic" else BAD_VALUES).items():
            if kind == "classic" or label in ("negative", "word"):
                yield f"{kind} {name} {label}", [queue(arguments=base | {name: value})]
        yield f"{kind} {name} changed", [given, queue(arguments=base | {name: other})]
        if kind == "classic":
            yield f"{kind} {name} dropped", [given, queue(arguments=base)]
            yield f"{kind} {name} added", [queue(arguments=base), given]


def _queue_cases():
    yield from _argument_cases()
    for label, value in (BAD_VALUES | EDGE_VALUES).items():
        yield f"x-queue-type {label}", [queue(arguments={"x-queue-type": value})]
        yield f"redeclared with x-max-length {label}", [queue(), queue(arguments={"x-max-length": value})]
        yield f"redeclared with x-queue-type {label}", [queue(), queue(arguments={"x-queue-type": value})]
    for name in ("undefined", "rabbit_classic_queue", "rabbit_quorum_queue", "Quorum"):
        yield f"x-queue-type {name}", [queue(arguments={"x-queue-type": name})]
    for flag, value in {"durable": False, "auto_delete": True, "exclusive": True}.items():
        yield f"quorum {flag}", [queue(arguments=QUORUM, **{flag: value})]
        yield f"queue {flag} changed", [queue(), queue(**{flag: value})]
        yield f"queue {flag} changed back", [queue(**{flag: value}), queue()]
        yield f"quorum {flag} changed", [queue(arguments=QUORUM), queue(arguments=QUORUM, **{flag: value})]
    classic, ttl = {"x-queue-type": "classic"}, {"x-message-ttl": 1}
    narrow_ttl = {"x-message-ttl": typed("s", struct.pack(">h", 1))}
    yield from {
        "quorum with no name": [queue(queue="", arguments=QUORUM)],
        "quorum with no name, exclusive": [queue(queue="", exclusive=True, arguments=QUORUM)],
        "quorum with every obstacle": [
            queue(durable=False, auto_delete=True, exclusive=True, arguments=QUORUM)
        ],
        "classic to quorum": [queue(arguments=classic), queue(arguments=QUORUM)],
        "untyped to quorum": [queue(), queue(arguments=QUORUM)],
        "untyped to classic": [queue(), queue(arguments=classic)],
        "quorum to classic": [queue(arguments=QUORUM), queue(arguments=classic)],
        "quorum to untyped": [queue(arguments=QUORUM), queue()],
        "quorum to untyped, with its limit": [
            queue(arguments=QUORUM | {"x-delivery-limit": 1}),
            queue(arguments={"x-delivery-limit": 1}),
        ],
        "classic to quorum, with more": [queue(), queue(arguments=QUORUM | ttl | {"x-delivery-limit": 1})],
        "another width": [queue(arguments=ttl), queue(arguments=narrow_ttl)],
        "another width dropped": [queue(arguments=narrow_ttl), queue()],
        "a number to text": [queue(arguments=ttl), queue(arguments={"x-message-ttl": "1"})],
        "two changed": [queue(), queue(arguments=ttl | {"x-expires": 600_000, "x-max-length": 1})],
        "two bad": [queue(arguments={"x-message-ttl": -1, "x-expires": -1, "x-delivery-limit": 1})],
        "a key without its exchange": [queue(arguments={"x-dead-letter-routing-key": "a"})],
        "a long dead-letter exchange": [queue(arguments={"x-dead-letter-exchange": "a" * 256})],
        "a reserved queue": [queue(queue="amq.@")],
        "a missing queue": [queue(passive=True)],
        "a missing queue with a long name": [queue(queue="q" * 255, passive=True)],
        "a missing queue with an accent": [queue(queue="é@", passive=True)],
        "a missing queue with a line end": [queue(queue="a\n@", passive=True)],
        "a missing reserved queue": [queue(queue="amq.@", passive=True)],
        "no last queue": [queue(queue="", passive=True)],
        "no last queue to bind": [bind(queue="", exchange="amq.direct")],
        "no last queue to delete": [delete_queue(queue="")],
        "no last queue to purge": [purge(queue="")],
        "a missing queue deleted": [delete_queue()],
        "a missing queue purged": [purge()],
        "a reserved queue deleted": [delete_queue(queue="amq.@")],
        "a quorum queue deleted if empty": [queue(arguments=QUORUM), delete_queue(if_empty=True)],
        "a quorum queue deleted if unused": [queue(arguments=QUORUM), delete_queue(if_unused=True)],
    }.items()
    for label, last in {
        "declared": queue(exclusive=True),
        "looked for": queue(passive=True),
        "bound": bind(exchange="amq.direct"),
        "unbound": unbind(exchange="amq.direct"),
        "purged": purge(),
        "deleted": delete_queue(),
    }.items():
        yield f"another's queue {label}", [ELSEWHERE, queue(exclusive=True), last]


def _exchange_cases():
    for kind in ("never-heard-of", "", "Direct", "x-random"):
        yield f"exchange type {kind!r}", [exchange(exchange_type=kind)]
        yield f"redeclared with exchange type {kind!r}", [exchange(), exchange(exchange_type=kind)]
    changes = {"exchange_type": "x-local-random", "durable": False, "auto_delete": True, "internal": True}
    for field, value in changes.items():
        yield f"exchange {field} changed", [exchange(), exchange(**{field: value})]
    for label, value in (BAD_VALUES | EDGE_VALUES).items():
        alternate = exchange(arguments={"alternate-exchange": value})
        yield f"alternate-exchange {label}", [alternate]
        yield f"alternate-exchange {label} added", [exchange(), alternate]
    for name, label in {"": "default", "amq.direct": "standard", "amq.@": "reserved", "@": "missing"}.items():
        yield f"{label} exchange declared", [exchange(exchange=name)]
        yield f"{label} exchange with no type", [exchange(exchange=name, exchange_type="never-heard-of")]
        yield f"{label} exchange as fanout", [exchange(exchange=name, exchange_type="fanout")]
        yield f"{label} exchange looked for", [exchange(exchange=name, passive=True)]
        yield f"{label} exchange deleted", [delete_exchange(exchange=name)]
        for verb, to_queue, to_exchange in (("bound", bind, join), ("unbound", unbind, part)):
            yield f"queue {verb}, {label} exchange", [queue(), to_queue(exchange=name)]
            yield f"missing queue {verb}, {label} exchange", [to_queue(exchange=name)]
            yield f"{label} source {verb}", [to_exchange(source=name, destination="amq.fanout")]
            yield f"{label} destination {verb}", [to_exchange(source="amq.fanout", destination=name)]
    alternates = [exchange(arguments={"alternate-exchange": name}) for name in "ab"]
    yield from {
        "alternate-exchange changed": alternates,
        "alternate-exchange dropped": [alternates[0], exchange()],
        "x-delayed-type added to a plain exchange": [
            exchange(),
            exchange(arguments={"x-delayed-type": "topic"}),
        ],
        "a reserved exchange with a bad argument": [
            exchange(exchange="amq.@", arguments={"alternate-exchange": 1})
        ],
        "an exchange in use": [exchange(), queue(), bind(), delete_exchange(if_unused=True)],
        "a destination in use": [exchange(), join(), delete_exchange(if_unused=True)],
        "both ends missing": [join(source="a@")],
    }.items()


def _binding_cases():
    headers, local_random = exchange(exchange_type="headers"), exchange(exchange_type="x-local-random")
    for label, value in (BAD_VALUES | EDGE_VALUES).items():
        yield f"x-match {label}", [headers, queue(), bind(arguments={"x-match": value})]
    yield from {
        "x-match on another type": [exchange(), queue(), bind(arguments={"x-match": "word"})],
        "x-match unbound": [headers, queue(), unbind(arguments={"x-match": "word"})],
        "x-local-random with a key": [local_random, queue(), bind(routing_key="k")],
        "x-local-random to quorum": [local_random, queue(arguments=QUORUM), bind()],
        "x-local-random to an exchange": [local_random, join(source="@", destination="amq.fanout")],
        "a transient queue bound": [exchange(), queue(durable=False), bind()],
        "an internal exchange bound": [exchange(internal=True), queue(), bind()],
    }.items()


CASES = dict(itertools.chain(_queue_cases(), _exchange_cases(), _binding_cases()))


def _reply(client, channel, request, name):
    """None if all is well."""
    method, fields = request
    fields = {key: one.replace("@", name) if isinstance(one, str) else one for key, one in fields.items()}
    client.send(methods.encode(channel, method, **fields))
    got = client.next()
    return f"{got.reply_code} {got.reply_text}" if got.name.endswith(".Close") else None


def replies(node, vhost):
    """By case: "ok", or the code and text of the first refusal."""
    found, client, other = {}, node.wire(vhost=vhost), node.wire(vhost=vhost)
    for number, (label, steps) in enumerate(CASES.items(), 2):
        name = f"n{number}"
        if steps[0] == ELSEWHERE:
            assert not _reply(other, 1, steps[1], name)
            steps = steps[2:]
        client.call(Channel.Open(), number)
        found[label] = next(filter(None, (_reply(client, number, one, name) for one in steps)), "ok")
        if found[label].startswith("5"):
            client = node.wire(vhost=vhost)
        elif found[label] != "ok":
            client.send(Channel.CloseOk(), channel=number)
    return found
