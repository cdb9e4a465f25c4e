"""Plain etcd members on loopback, as an operator would run them."""

import signal
import subprocess
import urllib.request

from tests.support.node import claim_port
from tests.support.waiting import eventually


class OutsideEtcd:
    def __init__(self, directory, size=1, flags=(), tls=None):
        """With `tls`, a client's context, it serves HTTPS, and `flags` name its certificate."""
        self._tls = tls
        self._claims = [claim_port() for _ in range(size)]
        self.directory, self._flags = directory, flags
        scheme = "https" if tls else "http"
        self.urls = [f"{scheme}://127.0.0.1:{port + 22000}" for port, _ in self._claims]
        self.peer_urls = [f"http://127.0.0.1:{port + 21000}" for port, _ in self._claims]
        self.processes = [None] * size

    def __enter__(self):
        for number in range(len(self.urls)):
            self.launch(number)
        self.wait()
        return self

    def __exit__(self, *_):
        for number in range(len(self.urls)):
            self.kill(number)
        for _, claim in self._claims:
            claim.close()

    def launch(self, number):
        members = ",".join(f"m{at}={url}" for at, url in enumerate(self.peer_urls))
        self.processes[number] = subprocess.Popen(
            [
                *("etcd", f"--name=m{number}", f"--data-dir={self.directory}/m{number}"),
                *(f"--{use}-client-urls={self.urls[number]}" for use in ("listen", "advertise")),
                *(f"--{use}-peer-urls={self.peer_urls[number]}" for use in ("listen", "initial-advertise")),
                *(f"--initial-cluster={members}", "--heartbeat-interval=30", "--election-timeout=300"),
                *self._flags,
            ],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def wait(self):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )

        def serves(url):
            try:
                return opener.open(f"{url}/v3/kv/range", b'{"key": "AA=="}', timeout=1).read()
            except OSError:
                return None

        for url in self.urls:
            eventually(lambda url=url: serves(url))

    def kill(self, number):
        self.processes[number].kill()
        self.processes[number].wait()

    def freeze(self, number):
        self.processes[number].send_signal(signal.SIGSTOP)
