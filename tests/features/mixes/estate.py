"""Random queues. Each dead-letters into a later one and the last keeps all, so few messages may vanish."""

from dataclasses import dataclass, field

from pamqp import commands

FANOUT, DELAYED, DEAD = "everyone", "later", "dead"


@dataclass(eq=False)
class Queue:
    name: str
    arguments: dict = field(default_factory=dict)  # Without "x-".
    target: "Queue | None" = None
    source: "Queue | None" = None  # If it has one, it gets nothing but a second copy of that one's letters.

    @property
    def overflow(self):
        return self.arguments.get("overflow", "drop-head")

    @property
    def refuses(self):
        return self.overflow != "drop-head"

    @property
    def insists(self):
        return self.arguments.get("dead-letter-strategy") == "at-least-once"

    @property
    def deduplicates(self):
        return "message-deduplication" in self.arguments

    @property
    def chain(self):
        """Where a message that enters here can come out."""
        return [self, *(self.target.chain if self.target else ())]

    @property
    def may_drop_letters(self):
        """A full target drops an at-most-once letter, as in RabbitMQ."""
        return any(one.target.overflow == "reject-publish" and not one.insists for one in self.chain[:-1])

    def route(self, method):
        source, target = (self.source, self) if self.source else (self, self.target)
        return method(queue=target.name, exchange=DEAD, routing_key=source.name)

    def __repr__(self):
        way = f" -> {self.target.name}" if self.target else f" <- {self.source.name}" if self.source else ""
        return f"{self.name} {self.arguments}" + way


def _random_arguments(rng):
    arguments, is_quorum = {}, rng.random() < 0.45
    if is_quorum:
        arguments["queue-type"] = "quorum"
        if rng.random() < 0.4:
            arguments["delivery-limit"] = rng.randint(0, 2)
    else:
        arguments |= rng.choice([{}, {}, {"queue-mode": "lazy"}])
        arguments |= rng.choice([{}, {}, {"max-priority": 3}, {"max-priority": 255}])
    limit = rng.choice([{"max-length": rng.choice([1, 5, 20])}, {"max-length-bytes": 200_000}])
    if rng.random() < 0.2:
        # Messages leave it only through clients, so we know for how long each held its key.
        arguments.pop("delivery-limit", None)
        arguments |= {"message-deduplication": True, **({"delivery-limit": -1} if is_quorum else {})}
        return arguments | rng.choice([{}, {**limit, "overflow": "reject-publish"}])
    if rng.random() < 0.35:
        arguments["message-ttl"] = rng.choice([0, 5, 40, 200])
    if rng.random() < 0.55:
        modes = ["drop-head", "reject-publish"] + ["reject-publish-dlx"] * (not is_quorum)
        arguments |= {**limit, "overflow": rng.choice(modes)}
    if is_quorum and rng.random() < 0.5:
        arguments |= {"dead-letter-strategy": "at-least-once", "overflow": "reject-publish"}
    if rng.random() < 0.1:
        arguments["single-active-consumer"] = True
    return arguments


def random_queues(rng):
    """Each comes before its target."""
    queues = [Queue("last", rng.choice([{}, {"queue-mode": "lazy"}]))]
    for number in range(rng.randint(3, 6), 0, -1):
        queue = Queue(f"q{number}", _random_arguments(rng))
        targets = [one for one in queues if not one.deduplicates]
        full = [one for one in targets if one.overflow == "reject-publish"]
        if queue.insists:
            # Such a target would make a new letter of every attempt.
            targets = [one for one in targets if one.overflow != "reject-publish-dlx"] + full * 4
        elif rng.random() < 0.9:
            targets = [one for one in targets if one not in full]
        queue.target = rng.choice(targets)
        queues.insert(0, queue)
    if (insisting := [one for one in queues if one.insists]) and rng.random() < 0.5:
        limit = {"max-length": rng.choice([1, 10]), "overflow": "reject-publish"}
        queues.append(Queue("second", limit, source=rng.choice(insisting)))
    return queues


def fanned_out(queues):
    return [one for one in queues if not (one.refuses or one.deduplicates)][:3]


def declare(wire, queues):
    for name, kind, arguments in (
        (FANOUT, "fanout", {}),
        (DEAD, "direct", {}),
        (DELAYED, "x-delayed-message", {"x-delayed-type": "direct"}),
    ):
        wire.call(commands.Exchange.Declare(0, name, kind, durable=True, arguments=arguments))
    for queue in queues:
        onward = {"dead-letter-exchange": DEAD, "dead-letter-routing-key": queue.name} if queue.target else {}
        arguments = {f"x-{key}": value for key, value in (queue.arguments | onward).items()}
        wire.call(commands.Queue.Declare(0, queue.name, durable=True, arguments=arguments))
        wire.call(commands.Queue.Bind(0, queue.name, DELAYED, queue.name))
    for queue in queues:
        if queue.target or queue.source:
            wire.call(queue.route(commands.Queue.Bind))
    for queue in fanned_out(queues):
        wire.call(commands.Queue.Bind(0, queue.name, FANOUT))


def random_policy(rng, queue):
    definition = rng.choice([{}, {"queue-mode": "lazy"}]) if "queue-type" not in queue.arguments else {}
    if queue.target and not queue.deduplicates:
        definition |= rng.choice([{}, {"max-length": rng.choice([1, 3, 30])}, {"max-length-bytes": 160_000}])
        definition |= rng.choice([{}, {"message-ttl": rng.choice([0, 20, 5000])}])
    return definition
