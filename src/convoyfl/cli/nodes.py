"""The two `start` commands, which make a node's plan and run it.

A node starts from a DIR that `convoy director init` or `convoy join` made. Or it starts in OpenFL's
way, without one: then flags and settings say who it is, and its state lies under `./.convoy`.

Each command imports its own server, so that neither kind of node loads the other's code.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

from convoyfl.cli.config import own_credentials, read_config, site_identity, with_proxy
from convoyfl.cli.parser import usage_error
from convoyfl.cli.serving import run_node
from convoyfl.disk.files import make_private
from convoyfl.errors import AGGREGATOR, ConvoyError
from convoyfl.linux import require_linux
from convoyfl.node.settings import DirectorSettings, EnvoySettings
from convoyfl.protocol.names import check_name
from convoyfl.transport.identity import (
    Credentials,
    Identity,
    is_loopback,
    join_address,
    require_loopback,
    split_address,
)
from convoyfl.transport.proxy import proxy_for

_STATE_WITHOUT_DIR = ".convoy"
_PORT_WITHOUT_DIR = 50051


def start_director(options: Namespace) -> None:
    from convoyfl.director.members import Home
    from convoyfl.director.server import DirectorPlan, serve

    require_linux("The Director")
    config = read_config(options, "director.yaml", "director.yaml")
    settings = config.settings(DirectorSettings)
    credentials = own_credentials(options, config)
    trust: Home | Credentials | None = credentials
    if options.dir:
        folder = work_root = options.dir
        trust = Home.open(folder)
        host, port = split_address(trust.address)
        # The name that sites dial may be a proxy's, so listen on every interface.
        host = settings.listen_host or (host if is_loopback(host) else "::")
    else:
        work_root = Path.cwd()
        folder = make_private(work_root / _STATE_WITHOUT_DIR / "director")
        host = settings.listen_host or "localhost"
        port = _PORT_WITHOUT_DIR
        if trust is None:
            require_loopback(host)
    listen = join_address(host, settings.listen_port or port)
    private = config.private_source(AGGREGATOR)
    plan = DirectorPlan(folder, work_root, listen, trust, settings, private)
    run_node(partial(serve, plan), options.parent_fd)


def start_envoy(options: Namespace) -> None:
    from convoyfl.envoy.plan import EnvoyPlan
    from convoyfl.envoy.server import serve

    require_linux("An Envoy")
    config = read_config(options, "envoy.yaml", "envoy_config.yaml")
    settings = config.settings(EnvoySettings)
    credentials = own_credentials(options, config)
    if options.dir:
        folder = work_root = options.dir
        identity = site_identity(folder, settings)
        if options.envoy_name not in (None, identity.name):
            usage_error(options, f"the name comes from the certificate, and is {identity.name}")
    else:
        if options.envoy_name is None:
            usage_error(options, "give the DIR that `convoy join` made, or -n NAME")
        if not (settings.director_host and settings.director_port):
            raise ConvoyError("The Envoy's settings need director_host and director_port.")
        address = join_address(settings.director_host, settings.director_port)
        identity = Identity(address, check_name(options.envoy_name), credentials)
        identity = with_proxy(identity, settings)
        work_root = Path.cwd()
        folder = make_private(work_root / _STATE_WITHOUT_DIR / "envoys" / identity.name)
    proxy_for(identity)  # a mistake in it stops the start, and is not tried again for ever
    plan = EnvoyPlan(folder, work_root, identity, settings, config.private_source(identity.name))
    run_node(partial(serve, plan), options.parent_fd)
