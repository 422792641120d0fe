"""The nodes' settings, from their files and from the environment."""

import pytest
from support import ROOT, write

from convoyfl.errors import ConvoyError
from convoyfl.node.settings import ConfigFile, DirectorSettings, EnvoySettings


@pytest.mark.parametrize("kind", [DirectorSettings, EnvoySettings])
def test_every_setting_is_in_the_reference(kind):
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in kind.__struct_fields__ if f"`{name}`" not in reference] == []


def test_the_environment_overrides_the_file_and_a_slip_in_it_is_named(tmp_path, monkeypatch):
    config = ConfigFile(write(tmp_path / "envoy.yaml", "settings: {monitoring_port: 1}"))
    for name, value in ("MONITORING_PORT", "2"), ("MONITORING_HOST", "::"), ("USERS", "[a, b]"):
        monkeypatch.setenv(f"CONVOY_{name}", value)
    expected = EnvoySettings(monitoring_port=2, monitoring_host="::", users=["a", "b"])
    assert config.settings(EnvoySettings) == expected
    monkeypatch.setenv("CONVOY_USERS", "[a, b")
    with pytest.raises(ConvoyError, match="CONVOY_USERS is not valid YAML"):
        config.settings(EnvoySettings)


@pytest.mark.parametrize("key", ["\N{NO-BREAK SPACE}\N{NO-BREAK SPACE}approval", "aproval"])
def test_a_setting_that_slipped_to_the_top_of_the_file_is_refused(tmp_path, key):
    config = ConfigFile(write(tmp_path / "envoy.yaml", f"settings:\n{key}: manual"))
    with pytest.raises(ConvoyError, match="Did you mean 'approval'"):
        config.settings(EnvoySettings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "settings: {prohibited_data_type: [pandas.DataFrame]}",
            "Did you mean 'prohibited_data_types'",
        ),
        ("setings: {approval: manual}", "Did you mean 'settings'"),
        ("settings:\napproval: manual", "belongs under `settings:`"),
        (
            "settings: {approval: manual}\nsettings: {share_output: true}",
            "'settings' is given twice",
        ),
        ("settings: {approval: sometimes}", "settings.approval"),
        ("settings: {allowed_data_types: [int], prohibited_data_types: [str]}", "not both"),
        ("settings:\n\tapproval: manual", "not valid YAML"),
        ("settings:\n  users:\n  approval: manual", "users has no value"),
        ("settings:\n  approval:", "approval has no value. Write auto or manual"),
        ("a: {private_attributes: m.x, approval: manual}", "approval under a belongs"),
        ("settings: {envoy: {approval: manual}}", "approval under envoy belongs"),
        ("A: {settings: {users: [alice]}}", "users under A belongs"),
        ("a: {callable_func: {template: m.f, approval: manual}}", "approval under a belongs"),
        ("a: {callable_func: {settings: {day: 2027-13-45}}}", "(?s)in quotes.*line 1"),
    ],
)
def test_a_slip_in_a_sites_settings_never_turns_a_safeguard_off(tmp_path, text, words):
    with pytest.raises(ConvoyError, match=words):
        ConfigFile(write(tmp_path / "envoy.yaml", text)).settings(EnvoySettings)


def test_an_empty_variable_cancels_nothing_and_a_wrong_one_is_blamed(tmp_path, monkeypatch):
    text = "settings: {approval: manual, prohibited_data_types: [int]}"
    config = ConfigFile(write(tmp_path / "envoy.yaml", text))
    monkeypatch.setenv("CONVOY_PROHIBITED_DATA_TYPES", "")
    monkeypatch.setenv("CONVOY_APPROVAL", "")
    expected = EnvoySettings(approval="manual", prohibited_data_types=["int"])
    assert config.settings(EnvoySettings) == expected
    with pytest.raises(ConvoyError, match="CONVOY_APPROVAL has no value"):
        ConfigFile(None).settings(EnvoySettings)
    for value, words in ("null", " has no value"), ("manaul", ": .*Write auto or manual"):
        monkeypatch.setenv("CONVOY_APPROVAL", value)
        with pytest.raises(ConvoyError, match=f"^CONVOY_APPROVAL{words}"):
            config.settings(EnvoySettings)


def test_a_callables_argument_may_bear_the_name_of_a_setting(tmp_path):
    text = "a: {callable_func: {template: m.f, settings: {users: 3}}}"
    config = ConfigFile(write(tmp_path / "envoy.yaml", text))
    assert config.settings(EnvoySettings) == EnvoySettings()


def test_anchors_placeholders_and_null_do_what_they_say(tmp_path, monkeypatch):
    text = "x-common: &c {director_port: 5}\nsettings: {<<: *c, users: , monitoring_port: 1}"
    monkeypatch.setenv("CONVOY_USERS", "[a]")
    monkeypatch.setenv("CONVOY_MONITORING_PORT", "null")
    found = ConfigFile(write(tmp_path / "envoy.yaml", text)).settings(EnvoySettings)
    assert found == EnvoySettings(director_port=5, users=["a"])


@pytest.mark.parametrize(
    ("text", "names"), [("alice", ["alice"]), ("alice, St Mary", ["alice", "St Mary"])]
)
def test_names_need_no_brackets(tmp_path, monkeypatch, text, names):
    path = write(tmp_path / "e.yaml", f"settings:\n  users: {text}\n  allowed_data_types: int")
    expected = EnvoySettings(users=names, allowed_data_types=["int"])
    assert ConfigFile(path).settings(EnvoySettings) == expected
    monkeypatch.setenv("CONVOY_USERS", text)
    assert ConfigFile(None).settings(DirectorSettings).users == names


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("CONVOY_APROVAL", "APPROVAL"),
        ("CONVOY_USER", "USERS"),
        ("CONVOY_PROHIBITED_TYPES", "PROHIBITED_DATA_TYPES"),
        ("CONVOY_MONITOR_PORT", "MONITORING_PORT"),
        ("convoy_approval", "APPROVAL"),
        ("CONVOYFL_APPROVAL", "APPROVAL"),
        ("CONVOY_SHARE-OUTPUT", "SHARE_OUTPUT"),
    ],
)
def test_a_misspelt_variable_is_refused(monkeypatch, variable, meant):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ConvoyError, match=f"{variable} is unknown. Did you mean 'CONVOY_{meant}'"):
        ConfigFile(None).settings(EnvoySettings)


def test_the_variables_of_kubernetes_and_of_other_roles_are_no_mistake(monkeypatch, caplog):
    for name, value in {
        "DIRECTOR_SERVICE_HOST": "192.0.2.1",
        "DIRECTOR_SERVICE_PORT": "50051",
        "DIRECTOR_SERVICE_PORT_GRPC": "50051",
        "DIRECTOR_PORT": "tcp://192.0.2.1:50051",
        "DIRECTOR_PORT_50051_TCP": "tcp://192.0.2.1:50051",
        "DIRECTOR_PORT_50051_TCP_PORT": "50051",
        "ENVOY_PORT": "tcp://192.0.2.2:9090",
        "SERVICE_HOST": "192.0.2.3",
        "LISTEN_PORT": "1",
        "IDENTITY": "alice",
        "WORKER": "mark",
        "DATA": "/data",
    }.items():
        monkeypatch.setenv(f"CONVOY_{name}", value)
    assert ConfigFile(None).settings(EnvoySettings) == EnvoySettings()
    assert caplog.messages == ["Ignoring the unknown variable CONVOY_DATA."]


@pytest.mark.parametrize("line", ["proxy: http://a:s3cret: @p:1", "proxy:http://a:s3cret@p:1"])
def test_a_slip_beside_a_proxys_password_does_not_show_it(tmp_path, line):
    with pytest.raises(ConvoyError) as caught:
        ConfigFile(write(tmp_path / "envoy.yaml", f"settings:\n  {line}")).settings(EnvoySettings)
    assert "s3cret" not in str(caught.value)
