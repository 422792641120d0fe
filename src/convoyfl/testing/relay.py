"""A link that can fail: a TCP relay on loopback."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target_port: int) -> None:
        self.bytes_up = self.bytes_down = 0
        self.bytes_per_second: float | None = None
        self._target = "127.0.0.1", target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._flowing.set()
        self._closed = False
        self._sockets: set[socket.socket] = set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def is_cut(self) -> bool:
        return not self._flowing.is_set()

    def cut(self) -> None:
        """Bytes silently stop, and neither end is told."""
        self._flowing.clear()

    def restore(self) -> None:
        self._flowing.set()

    def reset(self) -> None:
        """Close every connection, as a proxy or a firewall may."""
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.reset()
        self.restore()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.socket() as server, suppress(OSError):
            self._sockets |= {client, server}
            self._flowing.wait()
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self._closed:
                server.connect(self._target)
                down = threading.Thread(
                    target=self._pump, args=(server, client, False), daemon=True
                )
                down.start()
                self._pump(client, server, True)
                down.join()
        self._sockets -= {client, server}

    def _pump(self, source: socket.socket, sink: socket.socket, is_up: bool) -> None:
        with suppress(OSError):
            while data := source.recv(4096 if self.bytes_per_second else 1 << 18):
                self._flowing.wait()
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
                sink.sendall(data)
                if is_up:
                    self.bytes_up += len(data)
                else:
                    self.bytes_down += len(data)
        self._flowing.wait()  # across a cut link, not even a close gets through
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
