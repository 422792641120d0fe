"""A Director and its sites in network namespaces of their own, on links that are slow and lossy.

The calling process is the Director's host, and must have been started by `isolated`. Its network
then has no way out, and the kernel removes every process, device and mount when it ends.
"""

import ctypes
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from convoyfl.director.members import Home
from convoyfl.testing import Federation

DIRECTOR = "192.0.2.1"  # from a range that is set aside for examples
_TOOLS = ["unshare", "ip", "nft", "vde_switch", "wirefilter"]
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_UNSHARE = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
_UNSHARE += ["--map-root-user"] if os.geteuid() else []
_CLONE_NEWNET = 0x40000000


def why_unavailable():
    if missing := [tool for tool in _TOOLS if not shutil.which(tool, path=_PATH)]:
        return f"{', '.join(missing)} not installed: `make tools` does that, as root on Debian"
    trial = "mount -t tmpfs tmpfs /run && ip tuntap add trial mode tap && nft add table trial"
    done = subprocess.run(
        [*_UNSHARE, "sh", "-c", trial], env={"PATH": _PATH}, capture_output=True, text=True
    )
    return f"no network namespaces here: {done.stderr.strip()}" if done.returncode else None


def isolated(code, folder, timeout):
    """Runs Python code, which imports from `folder`, as the Director's host. Gives its output."""
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    line = [*_UNSHARE, sys.executable, "-c", code]
    options = {"cwd": folder, "env": env | {"PATH": _PATH}, "timeout": timeout, "text": True}
    return subprocess.check_output(line, **options)


class Network:
    """Each site has a link of its own to the Director. `loss` applies to each direction."""

    def __init__(self, sites, round_trip_ms=100, loss=0.01):
        assert os.getpid() == 1 and len(socket.if_nameindex()) == 1, "start this with `isolated`"
        self.sites = list(sites)
        _sh(f"""
            mount -t tmpfs tmpfs /run
            ip link set lo up
            ip link add hub type bridge
            ip address add {DIRECTOR}/24 dev hub
            ip link set hub up
        """)
        _filter(loss)
        for index, site in enumerate(self.sites):
            _wire(site, round_trip_ms / 2)
            with self.inside(site):
                _sh(f"""
                    ip link set lo up
                    ip address add 192.0.2.{10 + index}/24 dev far-{site}
                    ip link set far-{site} up
                """)
                _filter(loss)

    @contextmanager
    def inside(self, site):
        """Sockets that this thread opens, and processes that it starts, are the site's."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{site}") as theirs:
            _enter(theirs)
            try:
                yield
            finally:
                _enter(home)

    @contextmanager
    def partition(self, site):
        """No packet passes between the site and the Director, and neither is told."""
        address = f"192.0.2.{10 + self.sites.index(site)}"
        _sh(f"nft add element link cut {{ {address} }}")
        with self.inside(site):
            _sh(f"nft add element link cut {{ {DIRECTOR} }}")
        yield
        _sh(f"nft delete element link cut {{ {address} }}")
        with self.inside(site):
            _sh("nft flush set link cut")

    def set_send_buffers(self, megabytes):
        """The most that TCP keeps in flight. Linux's default is 4, and tuned hosts have more."""
        for host in (nullcontext(), *map(self.inside, self.sites)):
            with host:
                _sh(f"echo 4096 16384 {megabytes << 20} >/proc/sys/net/ipv4/tcp_wmem")

    def packets_lost(self):
        """On their way to the Director, and by chance rather than in a partition."""
        return int(re.search(r"counter packets (\d+)", _sh("nft list table link"))[1])

    @contextmanager
    def federation(self, folder, sites, aggregator=None):
        Home.create(Path(folder, "director"), f"{DIRECTOR}:50051")
        with Federation(sites, aggregator, folder=folder) as federation:
            for name, envoy in federation.envoys.items():
                envoy.stop()  # it was enrolled and started beside the Director
                with self.inside(name):
                    envoy.start(wait=False)
            for envoy in federation.envoys.values():
                envoy.wait_until_ready()
            yield federation


def _wire(site, delay_ms):
    """Two tap devices with a delay between them, since not every kernel has netem."""
    near, far, switch = f"near-{site}", f"far-{site}", f"/run/switch-{site}"
    _sh(f"""
        ip netns add {site}
        ip tuntap add {near} mode tap
        ip tuntap add {far} mode tap
        ip link set {near} master hub up
        ip link set {far} up
        vde_switch --daemon --hub --tap {far} --sock {switch} </dev/null >/dev/null
    """)
    # The switch opens its tap by name and in the background, so the tap cannot move before that.
    _until(lambda: _is_opened(far) and Path(switch, "ctl").exists(), "vde_switch")
    wirefilter = f"sleep infinity | wirefilter -v {switch}:tap://{near} -d {delay_ms:g}"
    _sh(f"""
        ip link set {far} netns {site}
        setsid -f sh -c '{wirefilter}' </dev/null >/dev/null 2>&1
    """)
    _until(lambda: _is_opened(near), "wirefilter")


def _is_opened(tap):
    return "LOWER_UP" in _sh(f"ip link show {tap}")


def _until(condition, program):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"{program} did not start"
        time.sleep(0.01)


def _filter(loss):
    # On arrival: a drop on the way out is reported to the sender, which then loses nothing.
    _sh(f"""nft -f - <<END
        table link {{
            set cut {{ type ipv4_addr; }}
            chain arriving {{
                type filter hook input priority 0
                iif lo accept
                ip saddr @cut drop
                numgen random mod 10000 < {round(loss * 10000)} counter drop
            }}
        }}\nEND""")


def _sh(script):
    return subprocess.check_output(["sh", "-e", "-c", script], text=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
