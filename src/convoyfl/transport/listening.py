"""Says why a node cannot open one of its ports."""

import errno
import socket

_FIRST_FREE_PORT = 1024


def why_not_listening(host: str, port: int, setting: str) -> str:
    """As `cause_and_cure`, after gRPC has failed. It keeps the cause to itself, so we try too."""
    # For "::" gRPC takes every interface, also on a machine without IPv6.
    host = "0.0.0.0" if host == "::" else host
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return cause_and_cure(error, port, setting)
    return f"the port is in use. Free it, or set {setting}_host and {setting}_port"


def cause_and_cure(error: OSError, port: int, setting: str) -> str:
    """With no full stop. `setting` is the first word of the settings for the host and the port."""
    if isinstance(error, PermissionError):
        if port >= _FIRST_FREE_PORT:
            return f"permission denied. Have this machine's policy allow it, or set {setting}_port"
        return (
            f"permission denied, as a port below {_FIRST_FREE_PORT} needs a privilege. Set "
            f"{setting}_port to a higher one and forward port {port} to it, or give the node "
            "CAP_NET_BIND_SERVICE (under systemd: AmbientCapabilities=CAP_NET_BIND_SERVICE)"
        )
    if error.errno == errno.EADDRINUSE:
        return f"the port is in use. Free it, or set {setting}_host and {setting}_port"
    return f"the address is not this machine's ({error.strerror}). Set {setting}_host"
