"""Which proxy is chosen, given the settings and the usual variables. Nothing is dialled."""

import pytest
from support.proxy import clear_proxy_variables

from convoyfl.errors import ConvoyError
from convoyfl.transport.identity import Credentials, Identity
from convoyfl.transport.proxy import proxy_for


@pytest.fixture
def choose(monkeypatch):
    clear_proxy_variables(monkeypatch)

    def chosen(address="fl.example.test:443", proxy=None, file=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        credentials = Credentials(b"", b"", b"")
        return proxy_for(Identity(address, "a", credentials, proxy=proxy, proxy_password_file=file))

    return chosen


def test_each_variable_counts_until_one_before_it_is_set(choose):
    assert choose(https_proxy="", HTTP_PROXY=" ", ALL_PROXY="socks5://socks.test:1080") is None
    names = "all_proxy HTTP_PROXY http_proxy HTTPS_PROXY https_proxy grpc_proxy CONVOY_PROXY"
    for port, name in enumerate(names.split(), 1):
        assert str(choose(**{name: f"p.test:{port}"})) == f"the proxy p.test:{port} (from {name})"
    assert choose(proxy="http://own.test").address == "own.test:80"
    assert choose(proxy="none") is None
    assert choose(CONVOY_PROXY="none") is None


@pytest.mark.parametrize("host", ["localhost", "LocalHost.", "127.0.0.1", "127.8.0.1", "[::1]"])
@pytest.mark.parametrize("variable", ["http_proxy", "HTTPS_PROXY", "CONVOY_PROXY"])
def test_loopback_takes_no_proxy_from_a_variable(choose, host, variable):
    assert choose(f"{host}:1", **{variable: "socks://even a malformed one"}) is None


@pytest.mark.parametrize("variable", ["no_proxy", "NO_PROXY"])
@pytest.mark.parametrize(
    ("host", "exempt", "is_direct"),
    [
        ("fl.example.test", "*", True),
        ("fl.example.test", "other.test, Example.TEST", True),
        ("fl.example.test", ".example.test", True),
        ("fl.example.test", "*.example.test", True),
        ("fl.example.test", "fl.example.test:443", True),
        ("fl.example.test", "fl.example.test:80", False),
        ("fl.example.test", "ample.test", False),
        ("fl.example.test", "localhost, ,.", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.7:443", True),
        ("192.0.2.7", "192.0.2.70,2001:db8::/32", False),
        ("[2001:db8::443]", "2001:db8::443", True),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
    ],
)
def test_no_proxy_exempts_what_it_lists(choose, variable, host, exempt, is_direct):
    found = choose(f"{host}:443", HTTPS_PROXY="http://p.test:3128", **{variable: exempt})
    assert (found is None) == is_direct
    assert choose(f"{host}:443", proxy="p.test:3128") is not None


@pytest.mark.parametrize("written", ["s3cr@t/#:?", "s3cr%40t%2F%23%3A%3F"])
def test_a_password_may_hold_any_character_and_is_never_shown(choose, written):
    proxy = choose(HTTPS_PROXY=f"http://corp%5Cann:{written}@p.test:3128/")
    assert (proxy.user, proxy.password) == ("corp\\ann", "s3cr@t/#:?")
    assert "s3cr" not in f"{proxy} {proxy!r}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_password_file_is_taken_literally(choose, tmp_path, encoding):
    (tmp_path / "password").write_bytes("gr\xfcn %40 \r\n".encode(encoding))
    proxy = choose(file=str(tmp_path / "password"), HTTPS_PROXY="http://ann@p.test:1")
    assert proxy.password == "gr\xfcn %40 "


@pytest.mark.parametrize(
    ("url", "file", "words"),
    [
        ("http://ann:s3cret", None, "malformed"),
        ("http://ann:s3cret@p.test:99999", None, "malformed"),
        ("http://ann:s3cret@p.test/proxy.pac", None, "malformed"),
        ("https://ann:s3cret@p.test:1", None, "only http://"),
        ("socks5://ann:s3cret@p.test:1", None, "only http://"),
        ("http://p.test:1", "password", "names no user"),
        ("http://ann@p.test:1", "missing", "missing cannot be read"),
    ],
)
def test_a_mistake_is_named_without_the_password(choose, url, file, words):
    with pytest.raises(ConvoyError, match=words) as caught:
        choose(file=file, HTTPS_PROXY=url)
    assert "s3cret" not in str(caught.value)


def test_plaintext_does_not_leave_the_machine_by_way_of_a_proxy():
    with pytest.raises(ConvoyError, match="Without TLS"):
        proxy_for(Identity("localhost:1", "a", None, proxy="p.test:1"))
