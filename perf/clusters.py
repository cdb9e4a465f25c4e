"""Several throw-away brokers on loopback, joined as an operator would join them."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from perf.nodes import Node, Setup, temporary_node


@contextmanager
def running_cluster(
    setup: Setup, broker: str, size: int, *, tls: bool = False, management: bool = False
) -> Iterator[list[Node]]:
    """Each is a disc node. The first founds the cluster. Nothing of them remains afterwards."""
    cookie = secrets.token_hex(16)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(temporary_node(setup, broker, tls=tls, management=management))
            for _ in range(size)
        ]
        for node in nodes if size > 1 else ():
            node.prepare_to_join(nodes[0], cookie)
        nodes[0].start()
        if size > 1:
            with ThreadPoolExecutor(size) as pool:
                list(pool.map(Node.start, nodes[1:]))
        for node in nodes[1:]:
            node.control("stop_app")
            node.control("join_cluster", nodes[0].name)
            node.control("start_app")
        yield nodes
