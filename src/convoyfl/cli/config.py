"""Finds what a node is to work with, among its flags, its YAML file and its folder."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from convoyfl.cli.log import start_logging
from convoyfl.cli.parser import usage_error
from convoyfl.node.settings import ConfigFile, EnvoySettings
from convoyfl.transport.identity import Credentials, Identity, join_address, split_address


def read_config(options: Namespace, in_dir: str, in_start_folder: str) -> ConfigFile:
    """The node's YAML file. Also starts the log, in the format that the settings ask for.

    That is the file given with -c. Otherwise it is the one named `in_dir` in DIR, which need not
    exist, or without DIR the one named `in_start_folder` in the working folder.
    """
    default = options.dir / in_dir if options.dir else Path(in_start_folder)
    path = options.config or (default if default.exists() else None)
    if path is None and not options.dir:
        usage_error(options, "give DIR, or -c FILE")
    config = ConfigFile(path)
    start_logging(options.log_level, as_json=config.log_format() == "json")
    return config


def own_credentials(options: Namespace, config: ConfigFile) -> Credentials | None:
    """Certificates from the operator's own authority. None with a DIR, or without TLS."""
    flags = options.root_cert_path, options.private_key_path, options.public_cert_path
    if options.dir:
        if any(flags) or not options.tls:
            usage_error(
                options, "DIR has its own certificates, so leave out either it or the TLS flags"
            )
        return None
    if not options.tls:
        return None
    root, key, certificate = (
        flag or path for flag, path in zip(flags, config.tls_files(), strict=True)
    )
    if not (root and key and certificate):
        usage_error(
            options, "TLS needs -rc, -pk and -oc. Or give a DIR, or on localhost --disable-tls"
        )
    return Credentials.read(root, key, certificate)


def site_identity(folder: Path, settings: EnvoySettings) -> Identity:
    """The identity in a site's folder, with the Director's address as the settings change it."""
    identity = Identity.load(folder)
    if identity.role != "envoy":
        raise PermissionError(
            f"{folder} holds the identity of a user, {identity.name}. An Envoy needs an "
            "invitation with --role envoy."
        )
    host, port = split_address(identity.address)
    identity.address = join_address(settings.director_host or host, settings.director_port or port)
    return with_proxy(identity, settings)


def with_proxy(identity: Identity, settings: EnvoySettings) -> Identity:
    return replace(identity, proxy=settings.proxy, proxy_password_file=settings.proxy_password_file)
