"""The YAML files of the Director and the Envoys, which have OpenFL's layout."""

import logging
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import yaml
from msgspec import Meta, Struct

from convoyfl.errors import ConvoyError
from convoyfl.jobs import PrivateSource
from convoyfl.messages import Seconds, TypeRule
from convoyfl.text import check_type_rule, nearest

log = logging.getLogger("convoyfl")

Port = Annotated[int, Meta(ge=0, le=65535)]

_PRIVATE_KEYS = ("private_attributes", "callable_func", "pickled")
_TLS_KEYS = ("root_certificate", "private_key", "certificate")
_TOP_KEYS = ("settings", "params", "aggregator", *_TLS_KEYS)


class NodeSettings(Struct, frozen=True, kw_only=True):
    monitoring_port: Port | None = None
    monitoring_host: str = "127.0.0.1"
    log_format: Literal["text", "json"] = "text"


class DirectorSettings(NodeSettings, frozen=True):
    listen_host: str | None = None
    listen_port: Port | None = None
    envoy_health_check_period: Seconds = 15.0
    install_requirements: bool = False
    users: list[str] | None = None


class EnvoySettings(NodeSettings, frozen=True):
    director_host: str | None = None
    director_port: Port | None = None
    error_detail: Literal["safe", "full"] = "safe"
    share_output: bool = False
    allowed_data_types: list[str] | None = None
    prohibited_data_types: list[str] | None = None
    users: list[str] | None = None
    approval: Literal["auto", "manual"] = "auto"
    install_requirements: bool = False

    def __post_init__(self) -> None:
        check_type_rule(self.allowed_data_types, self.prohibited_data_types)

    def type_rule(self, site: str) -> TypeRule | None:
        if self.allowed_data_types is None and not self.prohibited_data_types:
            return None
        return TypeRule(f"site {site}", self.allowed_data_types, self.prohibited_data_types)


S = TypeVar("S", DirectorSettings, EnvoySettings)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        # YAML would let a second `settings:` silently replace the first, and its rules with it.
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key!r} is given twice", node.start_mark)
        return super().construct_mapping(node, deep)


# Helm writes 0.00001 as 1e-05, which YAML 1.1 would read as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+e[-+]\d+\Z"), list("-0123456789")
)


class ConfigFile:
    """One node's configuration. Without a path it is empty, and the defaults hold."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            content = yaml.load(path.read_bytes(), _Loader) if path else None
        except OSError as error:
            raise ConvoyError(f"{path} cannot be read: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise ConvoyError(f"{path} is not valid YAML: {error}") from None
        self._content = self._mapping(content, "the file")

    def settings(self, kind: type[S]) -> S:
        """From `settings:` (or `params:`), then from variables such as CONVOY_SHARE_OUTPUT."""
        given, fields = self._given(), kind.__struct_fields__
        self._check_keys(given, fields, "under settings")
        for key, value in self._content.items():
            if key in fields:
                raise ConvoyError(
                    f"{self._path}: {key} belongs under `settings:`. Indent it there."
                )
            if not (isinstance(value, Mapping) and value.keys() & _PRIVATE_KEYS):
                if key not in _TOP_KEYS and (hint := nearest(key.strip(), fields)):
                    raise ConvoyError(
                        f"{self._path}: unknown key {key!r} at the top.{hint} That belongs under "
                        "`settings:`, indented with plain spaces."
                    )
                self._check_keys([key], _TOP_KEYS, "at the top")
        for name in fields:
            if (text := os.environ.get(f"CONVOY_{name.upper()}")) is not None:
                try:
                    given[name] = text if name.endswith("_host") else yaml.safe_load(text)
                except yaml.YAMLError as error:
                    raise ConvoyError(f"CONVOY_{name.upper()} is not valid YAML: {error}") from None
        for name in ("users", "allowed_data_types"):  # emptied by hand, it would admit everything
            if name in fields and given.get(name, []) is None:
                raise ConvoyError(
                    f"{self._path}: {name} has no value. Write [] for none, or remove it."
                )
        known = {name: given[name] for name in fields if given.get(name) is not None}
        try:
            return msgspec.convert(known, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$.", "`settings.")
            raise ConvoyError(f"{self._path or 'The environment'}: {problem}") from None

    def log_format(self) -> object:
        """Read ahead of the other settings, as reading those may log."""
        return os.environ.get("CONVOY_LOG_FORMAT", self._given().get("log_format"))

    def tls_files(self) -> list[Path | None]:
        """The root certificate, the private key and the certificate."""
        paths = (self._content.get(key) for key in _TLS_KEYS)
        return [Path(str(path)).expanduser() if path else None for path in paths]

    def private_source(self, name: str) -> PrivateSource:
        others = self._content.keys() - {name, "settings", "params", *_TLS_KEYS}
        if name not in self._content and (hint := nearest(name, others)):
            log.warning(f"{self._path} has no private attributes for {name!r}.{hint}")
        section = self._mapping(self._content.get(name), name)
        self._check_keys(section, _PRIVATE_KEYS, f"under {name}")
        function = self._mapping(section.get("callable_func"), "callable_func")
        self._check_keys(function, ("template", "settings"), "under callable_func")
        mapping, template = section.get("private_attributes"), function.get("template")
        for key, path, needed in (
            ("private_attributes", mapping, mapping),
            ("template", template, function),
        ):
            if needed and not (isinstance(path, str) and "." in path):
                raise ConvoyError(
                    f"{self._path}: {key} under {name} must be a dotted path such as "
                    f"`site_data.load`, not {path!r}."
                )
        if mapping and template:
            log.warning(
                f"{self._path}: {name} has both forms of private attributes; using callable_func."
            )
        folders = [os.getcwd(), *([str(self._path.resolve().parent)] if self._path else [])]
        arguments = self._mapping(function.get("settings"), "callable_func's settings")
        return PrivateSource(folders, mapping, template, arguments, section.get("pickled"))

    def _given(self) -> dict[str, Any]:
        given = self._mapping(self._content.get("params"), "params")
        return given | self._mapping(self._content.get("settings"), "settings")

    def _mapping(self, value: object, where: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, Mapping):
            raise ConvoyError(f"{self._path}: {where} must hold `key: value` lines, not {value!r}.")
        return {str(key): item for key, item in (value or {}).items()}

    def _check_keys(self, keys: Iterable[str], known: tuple[str, ...], where: str) -> None:
        """A near miss is refused, since ignoring it could turn off a safeguard."""
        for key in (key for key in keys if key not in known):
            if hint := nearest(key, known):
                raise ConvoyError(f"{self._path}: unknown key {key!r} {where}.{hint}")
            log.warning(f"{self._path}: ignoring the unknown key {key!r} {where}.")
