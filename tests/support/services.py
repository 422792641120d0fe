"""What the tests of ports, pages and deployments share."""

import http.client
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from support import ROOT


def tool(name):
    found = shutil.which(name, path=f"{ROOT / '.tools/bin'}:{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name}, which `make tools` installs where it can")


def hold_port(stack):
    """A port that only a server with SO_REUSEADDR can take, so no other test is given it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@contextmanager
def running(line, **options):
    with subprocess.Popen([str(word) for word in line], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(url, method="GET", body=None, headers=(), context=None):
    """The status and the text, or None and nothing while the port is closed."""
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=60, context=context)
        if context
        else http.client.HTTPConnection(parts.netloc, timeout=60)
    )
    try:
        connection.request(method, url.partition(parts.netloc)[2], body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()
