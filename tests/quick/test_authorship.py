"""A message counts as convoyfl's own, and so may leave a site, only if convoyfl wrote it."""

import os
import types

import pytest

import convoyfl
from convoyfl import ConvoyError, FlowError, FLSpec, LocalRuntime, fedavg
from convoyfl.codec.blob_store import BlobStore
from convoyfl.errors import StorageError, Unreachable
from convoyfl.flow.spec import RuntimeView
from convoyfl.protocol.messages import Blob
from convoyfl.worker.authorship import is_our_message

PACKAGE = os.path.dirname(convoyfl.__file__)


def error_of(function, *arguments):
    with pytest.raises(ConvoyError) as caught:
        function(*arguments)
    return caught.value


def raiser_in(file):
    def raiser(self, error):
        raise error

    return types.FunctionType(raiser.__code__.replace(co_filename=file), {})


def test_our_complaints_about_a_flow_and_its_storage_are_ours(tmp_path):
    assert is_our_message(error_of(FLSpec().next, print))
    assert is_our_message(error_of(BlobStore(tmp_path).get, Blob("0" * 32, 100_000)))


@pytest.mark.parametrize("file", ["moved.py", "a/new/folder.py"])
@pytest.mark.parametrize("kind", [FlowError, StorageError])
def test_it_does_not_matter_where_in_the_package_a_file_lies(file, kind):
    assert is_our_message(error_of(raiser_in(f"{PACKAGE}/{file}"), None, kind("ours")))


@pytest.mark.parametrize("file", [__file__, f"{PACKAGE}_site/flow/data.py", "<string>"])
def test_our_error_type_in_anyone_elses_code_is_not_ours(file):
    assert not is_our_message(error_of(raiser_in(file), None, FlowError("a row")))


def test_an_error_that_only_passes_through_our_code_is_not_ours():
    def rows():
        raise FlowError("a row")
        yield

    assert not is_our_message(error_of(fedavg, rows()))


def test_an_error_that_was_never_raised_is_not_ours():
    assert not is_our_message(FlowError("a row"))


@pytest.mark.parametrize("error", [ConvoyError("a row"), Unreachable("a row")])
def test_our_errors_that_quote_others_are_not_ours(error):
    assert not is_our_message(error_of(raiser_in(f"{PACKAGE}/any.py"), None, error))


def test_what_another_runtime_or_run_raises_inside_a_step_is_not_ours():
    class Handle(convoyfl.Run):
        pass

    Handle.__abstractmethods__ = frozenset()
    method = raiser_in(f"{PACKAGE}/any.py")
    for kind in (LocalRuntime, Handle):
        assert not is_our_message(error_of(method, object.__new__(kind), FlowError("a row")))
    assert is_our_message(error_of(method, RuntimeView([]), FlowError("about its own run")))
