"""Clusters of real nodes on loopback, made with the commands that an operator types."""

import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.waiting import eventually

COOKIE = "ONLYFORTESTSONLYFORTESTS"
LOOPBACK_ONLY = "distribution.listener.interface = 127.0.0.1"


@pytest.fixture(scope="session")
def etcd_binary():
    if not (path := shutil.which("etcd")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("etcd is missing: apt-get install etcd-server")
    return path


class Cluster(list):
    """Its nodes. The first is the founder."""

    def __init__(self, make_node):
        self._make_node = make_node

    def new_node(self, config="", env=None, workers=2, **options):
        """One that could join, not yet started."""
        env = {"RABBITMQ_ERLANG_COOKIE": COOKIE, **(env or {})}
        return self._make_node(workers=workers, config=f"{LOOPBACK_ONLY}\n{config}", env=env, **options)

    def join(self, node, *flags):
        node.ctl("stop_app")
        node.ctl("join_cluster", *flags, self[0].name)
        node.ctl("start_app")
        self.append(node)
        return node

    def status(self, node=None):
        return json.loads((node or self[0]).ctl("cluster_status", "--formatter", "json"))

    def start(self, *nodes):
        """Together, since each waits for a majority."""
        nodes = nodes or self
        with ThreadPoolExecutor(len(nodes)) as pool:
            list(pool.map(lambda node: node.start(), nodes))

    @staticmethod
    def etcd_process(node):
        for child in psutil.Process(node.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "etcd":
                    return child
        return None

    def leader(self):
        """The node whose member leads etcd."""
        return eventually(lambda: next((one for one in self if one.name == self._leader_name()), None))

    def _leader_name(self):
        return self.status(next(one for one in self if one.process.poll() is None))["etcd"]["leader"]

    @contextlib.contextmanager
    def frozen(self, node):
        """etcd has a process group of its own, so a signal to the node's group misses it."""
        supervisor = psutil.Process(node.process.pid)
        processes = [supervisor, *supervisor.children()]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGCONT)


@pytest.fixture
def make_cluster(make_node, etcd_binary):
    """make_cluster(3) has three running disc nodes; make_cluster(3, ram=2) is quicker, and has one.

    Other options go to every node. etcd makes the third disc node, and each after it, wait up to 5 s.
    """

    def make(size, ram=0, **options):
        cluster = Cluster(make_node)
        nodes = [cluster.new_node(**options) for _ in range(size)]
        if nodes:
            cluster.start(*nodes)
            cluster.append(nodes[0])
        for number, node in enumerate(nodes[1:], 1):
            cluster.join(node, *["--ram"] * (number >= size - ram))
        return cluster

    return make
