"""Runs a folder of black-box pytest cases, which take AMQP_URL and HTTP_URL, against fresh nodes."""

import os
import subprocess
import sys
import tempfile

from tests.support.node import Node

# Connections that stay where they were accepted put every ring to use.
NODES = [(1, ""), (3, ""), (3, "connection_handoff = false")]


def main(cases, *pytest_arguments):
    for workers, config in NODES:
        print(f"workers = {workers} {config}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            node = Node(directory, workers, config, plugins="rabbitmq_management")
            try:
                node.start()
                urls = {"AMQP_URL": node.url, "HTTP_URL": f"http://127.0.0.1:{node.port + 10000}"}
                command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
                subprocess.run([*command, *pytest_arguments], cwd=cases, env=os.environ | urls, check=True)
                node.stop()
                assert "Traceback" not in node.log, node.log
            finally:
                node.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
