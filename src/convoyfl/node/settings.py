"""The YAML files of the Director and the Envoys, which have OpenFL's layout."""

import io
import logging
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta, Struct

from convoyfl.errors import ConvoyError
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import TypeRule
from convoyfl.protocol.names import check_type_rule, check_variables, is_service_link
from convoyfl.protocol.rules import Seconds
from convoyfl.text import nearest

log = logging.getLogger("convoyfl")

Port = Annotated[int, Meta(ge=0, le=65535)]

_PRIVATE_KEYS = ("private_attributes", "callable_func", "pickled")
_TLS_KEYS = ("root_certificate", "private_key", "certificate")
_TOP_KEYS = ("settings", "params", "aggregator", *_TLS_KEYS)
# With its value deleted, each of these would fall back to a default that admits everything.
_NEVER_EMPTY = {
    "users": "Write [] for none",
    "allowed_data_types": "Write [] for none",
    "approval": "Write auto or manual",
}


class NodeSettings(Struct, frozen=True, kw_only=True):
    """What both kinds of node take. `docs/reference.md` says what each setting means.

    Each field, here or in a subclass, is read from the file and from the environment, and is
    checked against its type.
    """

    monitoring_port: Port | None = None
    monitoring_host: str = "127.0.0.1"
    log_format: Literal["text", "json"] = "text"


class DirectorSettings(NodeSettings, frozen=True):
    """The `settings:` of director.yaml."""

    listen_host: str | None = None
    listen_port: Port | None = None
    envoy_health_check_period: Seconds = 15.0
    install_requirements: bool = False
    users: list[str] | None = None


class EnvoySettings(NodeSettings, frozen=True):
    """The `settings:` of envoy.yaml."""

    director_host: str | None = None
    director_port: Port | None = None
    proxy: str | None = None
    proxy_password_file: str | None = None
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
        """The site's rule on which types may leave it, or None if it has none."""
        if self.allowed_data_types is None and not self.prohibited_data_types:
            return None
        return TypeRule(f"site {site}", self.allowed_data_types, self.prohibited_data_types)


S = TypeVar("S", DirectorSettings, EnvoySettings)


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and gives the line of a value that cannot be read."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        # YAML would let a second `settings:` silently replace the first, and its rules with it.
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key!r} is given twice", node.start_mark)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # such as a date that does not exist
            problem = f"{error}. If this is text, put it in quotes"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


# Helm writes 0.00001 as 1e-05, which YAML 1.1 would read as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+e[-+]\d+\Z"), list("-0123456789")
)


class ConfigFile:
    """One node's configuration. Without a path it is empty, and the defaults hold."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            # From a stream, PyYAML names a faulty line and does not quote it with its password.
            with path.open("rb") if path else io.BytesIO() as file:
                content = yaml.load(file, _Loader)
        except OSError as error:
            raise ConvoyError(f"{path} cannot be read: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise ConvoyError(f"{path} is not valid YAML: {error}") from None
        self._content = self._mapping(content, "the file")

    def settings(self, kind: type[S]) -> S:
        """From `settings:` (or `params:`), then from variables such as CONVOY_SHARE_OUTPUT."""
        given = self._given()
        fields = kind.__struct_fields__
        self._check_keys(given, fields, "under settings")
        self._refuse_strays(fields)
        # Those of the other kind of node pass, since one environment may serve both.
        every_setting = {*DirectorSettings.__struct_fields__, *EnvoySettings.__struct_fields__}
        for variable in check_variables(os.environ, every_setting):
            log.warning(f"Ignoring the unknown variable {variable}.")
        found = {}
        for field in msgspec.structs.fields(kind):
            name = field.name
            where, value = self._look_up(name, given)
            if isinstance(value, str) and field.type == list[str] | None:
                value = _names_in(value)
            if value is not None:
                found[name] = _converted(where, value, field.type)
            elif where and name in _NEVER_EMPTY:
                raise ConvoyError(f"{where} has no value. {_NEVER_EMPTY[name]}, or remove it.")
        try:
            return kind(**found)
        except ValueError as error:
            raise ConvoyError(f"{self._path or 'The environment'}: {error}") from None

    def _look_up(self, name: str, given: dict[str, Any]) -> tuple[str, object]:
        """Where the setting is given, or "" if nowhere, and its value, or None if it is empty."""
        variable = f"CONVOY_{name.upper()}"
        # An empty variable, as a template leaves it, must not cancel what the file says.
        text = os.environ.get(variable, "")
        if text.strip() and not is_service_link(variable, text):
            return variable, _from_environment(variable)
        if name in given:
            return f"{self._path}: settings.{name}", given[name]
        return (variable if variable in os.environ else ""), None

    def _refuse_strays(self, fields: tuple[str, ...]) -> None:
        """A setting that is indented too little or too much would silently be off."""
        cure = "belongs under `settings:`, one level deep. Indent with plain spaces."
        for key, value in self._content.items():
            if key in fields:
                raise ConvoyError(f"{self._path}: {key} {cure}")
            is_a_nodes_section = isinstance(value, Mapping) and value.keys() & _PRIVATE_KEYS
            if not is_a_nodes_section:
                if key not in _TOP_KEYS and (hint := nearest(key.strip(), fields)):
                    raise ConvoyError(f"{self._path}: unknown key {key!r}.{hint} That {cure}")
                self._check_keys([key], _TOP_KEYS, "at the top")
        given = self._given()
        sections = {k: v for k, v in self._content.items() if k not in ("settings", "params")}
        for key, section in (*sections.items(), *given.items()):
            for name, value in _entries(section):
                # If it is in force too, this is no mistake: a YAML anchor may have copied it.
                if name in fields and (name, value) not in given.items():
                    raise ConvoyError(f"{self._path}: {name} under {key} {cure}")

    def log_format(self) -> object:
        """Read ahead of the other settings, as reading those may log."""
        return os.environ.get("CONVOY_LOG_FORMAT") or self._given().get("log_format")

    def tls_files(self) -> list[Path | None]:
        """The root certificate, the private key and the certificate."""
        paths = (self._content.get(key) for key in _TLS_KEYS)
        return [Path(str(path)).expanduser() if path else None for path in paths]

    def private_source(self, name: str) -> PrivateSource:
        """Where the private attributes of the site `name`, or of "aggregator", come from."""
        others = self._content.keys() - {name, "settings", "params", *_TLS_KEYS}
        if name not in self._content and (hint := nearest(name, others)):
            log.warning(f"{self._path} has no private attributes for {name!r}.{hint}")
        section = self._mapping(self._content.get(name), name)
        self._check_keys(section, _PRIVATE_KEYS, f"under {name}")
        function = self._mapping(section.get("callable_func"), "callable_func")
        self._check_keys(function, ("template", "settings"), "under callable_func")
        mapping = section.get("private_attributes")
        template = function.get("template")
        if mapping:
            self._require_dotted(mapping, f"private_attributes under {name}")
        if function:
            self._require_dotted(template, f"template under {name}")
        if mapping and template:
            log.warning(
                f"{self._path}: {name} has both forms of private attributes; using callable_func."
            )
        folders = [os.getcwd()]
        if self._path:
            folders.append(str(self._path.resolve().parent))
        arguments = self._mapping(function.get("settings"), "callable_func's settings")
        return PrivateSource(folders, mapping, template, arguments, section.get("pickled"))

    def _require_dotted(self, value: object, where: str) -> None:
        if not (isinstance(value, str) and "." in value):
            raise ConvoyError(
                f"{self._path}: {where} must be a dotted path such as `site_data.load`, "
                f"not {value!r}."
            )

    def _given(self) -> dict[str, Any]:
        """The settings in the file. `params:` is OpenFL's other name for them."""
        given = self._mapping(self._content.get("params"), "params")
        return given | self._mapping(self._content.get("settings"), "settings")

    def _mapping(self, value: object, where: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, Mapping):
            shown = re.sub(r"://.*@", "://...@", repr(value))  # a proxy's password
            raise ConvoyError(f"{self._path}: {where} must hold `key: value` lines, not {shown}.")
        return {str(key): item for key, item in (value or {}).items()}

    def _check_keys(self, keys: Iterable[str], known: tuple[str, ...], where: str) -> None:
        """A near miss is refused, since ignoring it could turn off a safeguard."""
        for key in keys:
            if key in known:
                continue
            if hint := nearest(key, known):
                raise ConvoyError(f"{self._path}: unknown key {key!r} {where}.{hint}")
            log.warning(f"{self._path}: ignoring the unknown key {key!r} {where}.")


def _entries(section: object) -> Iterator[tuple[object, object]]:
    """The keys and values of a section and of its subsections, but not a callable's arguments."""
    if isinstance(section, Mapping):
        yield from section.items()
        for key in ("settings", "params", "callable_func"):
            if isinstance(inner := section.get(key), Mapping):
                yield from inner.items()


def _names_in(text: str) -> list[str] | None:
    """`alice` or `alice, bob`, where a list is due. No name of a member or a type has a comma."""
    return [name.strip() for name in text.split(",") if name.strip()] or None


def _from_environment(variable: str) -> object:
    """Read as YAML, but for addresses and paths: YAML would take `[::1]` for a list."""
    text = os.environ[variable]
    try:
        return text if variable.endswith(("_HOST", "_PROXY", "_FILE")) else yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ConvoyError(f"{variable} is not valid YAML: {error}") from None


def _converted(where: str, value: object, kind: object) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        cure = ""
        if get_origin(kind) is Literal:
            cure = f". Write {' or '.join(get_args(kind))}."
        elif kind == list[str] | None:
            cure = ". Write names as [alice, bob], with quotes around any that is a number."
        elif isinstance(value, bool) and where.endswith(".proxy"):
            cure = ". Write http://HOST:PORT, or none."
        raise ConvoyError(f"{where}: {error}{cure}") from None
