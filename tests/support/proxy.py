"""An HTTP proxy on loopback, which knows one made-up host and leads nowhere else."""

import base64
import os
import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

DIRECTOR = "director.test"


def clear_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if "proxy" in name.lower():
            monkeypatch.delenv(name)


class Proxy(ThreadingTCPServer):
    """Set `login` to ask for one, and `answer` to give that to everybody."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.login = None
        self.answer = None
        self.asked_for = []


@contextmanager
def running_proxy():
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            lines = []
            while line := self.rfile.readline().decode().strip():
                lines.append(line)
            if lines:
                self._answer(lines[0].split()[1], lines[1:])

    def _answer(self, target, headers):
        proxy = self.server
        proxy.asked_for.append(target)
        host, _, port = target.rpartition(":")
        login = base64.b64encode((proxy.login or "").encode()).decode()
        if proxy.answer:
            return self.wfile.write(f"{proxy.answer}\r\n\r\n".encode())
        if login and f"Proxy-Authorization: Basic {login}" not in headers:
            return self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        with socket.socket() as far:
            is_known = host.endswith(".test") or host == "127.0.0.1"
            if not is_known or far.connect_ex(("127.0.0.1", int(port))):
                return self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while True:
                for ready in select.select(other, [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return None
                    other[ready].sendall(data)
