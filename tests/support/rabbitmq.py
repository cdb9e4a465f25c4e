"""A real RabbitMQ to compare with, driven like a Node.

with RabbitMQ(tmp_path, config="...", plugins="rabbitmq_management").start() as rabbit:
    rabbit.channel().queue_declare("q", durable=True)
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.node import Node
from tests.support.waiting import eventually

START_PATIENCE_S = 300
# Its start takes seconds of processor time, which the usual limit does not allow for on a busy machine.
slow_start = pytest.mark.timeout(START_PATIENCE_S + 120)
LISTENERS = {"rabbitmq_management": ("management", 10000), "rabbitmq_prometheus": ("prometheus", 10020)}
LOOPBACK_ONLY = "-kernel inet_dist_use_interface {127,0,0,1}"
ONE_QUIET_SCHEDULER = "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none"


def rabbitmq_prefix():
    """Where RabbitMQ and Erlang are installed. Without them the test is skipped, or fails in CI."""
    prefix = os.environ.get("LEVERET_TEST_RABBITMQ")
    if prefix:
        assert Path(prefix, "bin/rabbitmq-server").exists(), f"there is no bin/rabbitmq-server in {prefix}"
        return Path(prefix)
    reason = "LEVERET_TEST_RABBITMQ does not name the prefix of a RabbitMQ to compare with"
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class RabbitMQ(Node):
    """Its ports are a Node's. `config` must put the listeners of any other plugin on loopback."""

    def __init__(self, directory, config="", plugins="", env=None):
        self.prefix = rabbitmq_prefix()
        super().__init__(directory, plugins=plugins)
        lines = ["distribution.listener.interface = 127.0.0.1"]
        for plugin, (section, shift) in LISTENERS.items():
            if plugin in (plugins or ""):
                lines += [f"{section}.tcp.ip = 127.0.0.1", f"{section}.tcp.port = {self.port + shift}"]
        self.config_file.write_text("\n".join([*lines, config, ""]))
        self.command = [self.prefix / "bin/rabbitmq-server"]
        self.env |= {
            "PATH": f"{self.prefix}/bin{os.pathsep}{self.env['PATH']}",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.port + 21000),
            "RABBITMQ_DIST_PORT": str(self.port + 20000),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(self.port + 22000),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(self.port + 22000),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": ONE_QUIET_SCHEDULER,
            "RABBITMQ_CTL_ERL_ARGS": f"{ONE_QUIET_SCHEDULER} {LOOPBACK_ONLY}",
            **(env or {}),
        }
        self._epmd = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start_port_mapper(self):
        """Left to itself, Erlang would start it as a daemon that outlives the test."""
        self._epmd = self._epmd or subprocess.Popen([self.prefix / "bin/epmd"], env=self.env)

    def start(self):
        self._start_port_mapper()
        try:
            self.launch()
            eventually(
                lambda: "completed with" in self.output or self.process.poll() is not None, START_PATIENCE_S
            )
            assert self.process.poll() is None, self.output + self.log
        except BaseException:
            self.close()
            raise
        return self

    def close(self):
        super().close()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()
            self._epmd = None

    def run(self, command, *arguments, stdin=None):
        """`command` is in the prefix's bin, such as rabbitmq-diagnostics or erl."""
        self._start_port_mapper()
        return subprocess.run(
            [self.prefix / "bin" / command, *map(str, arguments)],
            env=self.env,
            cwd=self.directory,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=START_PATIENCE_S,
        )

    def ctl(self, *arguments):
        """The output of a rabbitmqctl command that must succeed."""
        done = self.run("rabbitmqctl", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
