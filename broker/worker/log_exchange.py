"""In the first worker: publishes the log records of every process to amq.rabbitmq.log."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Final

from broker import logs
from broker.amqp.properties import Properties
from broker.config.environment import log_socket_path
from broker.definitions.accounts import LOG_EXCHANGE
from broker.front.context import FrontContext
from broker.native.batch import Batch
from broker.native.poller import Poller

RECORDS_IN_A_TURN: Final = 256


def publish_records(front: FrontContext, poller: Poller, catch_up: Callable[[], None]) -> None:
    if front.worker or not front.settings.log.exchange:
        return
    path, records = log_socket_path(front.node_name), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    records.bind(path)
    records.setblocking(False)

    def on_readable() -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(RECORDS_IN_A_TURN):
                level, text = records.recv(logs.DATAGRAM_SIZE_MAX).split(b" ", 1)
                catch_up()
                _publish(front, level, text)

    poller.watch(records.fileno(), on_readable)


def _publish(front: FrontContext, level: bytes, text: bytes) -> None:
    properties = Properties()
    properties.values.update(content_type=b"text/plain", timestamp=front.scheduler.unix_ms // 1000)
    properties.set_headers({"node": front.node_name})
    message = Batch()
    message.add(LOG_EXCHANGE.encode(), level, properties.encode(), text)
    queues = front.routes.resolve(front.settings.default_vhost, LOG_EXCHANGE, message.envelope())
    front.routes.send(message, queues or [])
