"""Ray's address file counts only while a cluster answers there."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import write
from support.services import hold_port

from convoyfl.local.ray.cluster import _cluster_is_running


@pytest.fixture
def is_joined(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    for name in "RAY_ADDRESS", "RAY_USE_TLS":
        monkeypatch.delenv(name, raising=False)

    def with_file(text):
        write(tmp_path / "ray" / "ray_current_cluster", text)
        return _cluster_is_running()

    return with_file


def test_a_file_that_leads_nowhere_is_passed_over(is_joined, stack):
    assert not any(map(is_joined, [f"127.0.0.1:{hold_port(stack)}", "", "cut short"]))


def test_another_service_on_that_port_is_not_taken_for_a_cluster(is_joined):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"-ERR unknown command\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        assert not is_joined(f"127.0.0.1:{server.getsockname()[1]}")


def test_a_head_that_answers_is_joined(is_joined, stack):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    stack.callback(server.stop, None)
    assert is_joined(f"127.0.0.1:{port}\n")
