"""A link that can fail: a TCP relay on loopback."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """Carries an Envoy's connections to the Director, and fails as a network does::

        federation.envoys["north"].link.bytes_per_second = 1e6

    Attributes:
        bytes_per_second: The speed of each connection in each direction, or None for no limit.
        bytes_up: What it has carried towards the Director.
        bytes_down: What it has carried back.
        port: Where it listens, on loopback.
    """

    def __init__(self, target_port: int) -> None:
        self.bytes_up = 0
        self.bytes_down = 0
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
        """Whether `cut` was called, and `restore` not since."""
        return not self._flowing.is_set()

    def cut(self) -> None:
        """Stop the bytes in both directions. Neither end is told, and none are lost."""
        self._flowing.clear()

    def restore(self) -> None:
        """Let the bytes flow again."""
        self._flowing.set()

    def reset(self) -> None:
        """Close every connection, as a proxy or a firewall may."""
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the relay and its connections. A `Federation` does this when its block ends."""
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.reset()
        self.restore()  # so that threads which wait on a cut link can end

    def _accept(self) -> None:
        with suppress(OSError):  # which is how `close` ends this
            while True:
                client, _ = self._listener.accept()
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
        """Copy one direction of a connection until it ends, and then end both directions."""
        with suppress(OSError):
            # Small reads when throttled, so that bytes trickle and do not come in rare bursts.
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
