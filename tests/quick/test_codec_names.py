"""Our names in stored states: format 1's paths still open, and nothing new holds a path."""

import random

import msgspec
import numpy as np
import pytest
import torch
from formats import stored_values
from formats.stored_values import FOLDER, POLICIES, PUBLIC, TRUSTED

import convoyfl
from convoyfl.codec import generators, libraries, names
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.buffers import Packer, unpack
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.local import LocalDecoder, LocalEncoder
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.flow.steps import steps_of
from convoyfl.protocol.messages import OwnState, Packed
from convoyfl.recovery.format1 import SavedState

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize")
needs_pyarrow = pytest.mark.libraries  # for one of the stored values


@pytest.fixture(autouse=True)
def _generators_put_back():
    before = generators.capture()
    yield
    generators.restore(before)


def words(trusted=TRUSTED):
    return Vocabulary(stored_values.__name__, lambda module: False, (), trusted)


def stored(name, kind):
    return msgspec.msgpack.decode((FOLDER / f"{name}.msgpack").read_bytes(), type=kind)


def restored(name, private):
    attributes = {}
    state = SavedState(stored(name, OwnState), BlobStore(FOLDER, at_node=False), words())
    state.restore(private, attributes)
    return attributes


def shown(value):
    """Something that compares equal for equal values of each kind that is stored."""
    if isinstance(value, np.random.BitGenerator | np.random.SeedSequence):
        return repr(value.state)
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return value.random()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, convoyfl.Inputs):
        return list(value), value.absent
    if hasattr(value, "toarray"):
        return value.toarray().tolist()
    if callable(value) and value is not convoyfl.fedavg:
        return value(5)
    return repr(value)


def assert_has_the_travelling_values(found):
    for name, expected in stored_values.travelling().items():
        assert type(found[name]) is type(expected), name
        assert shown(found[name]) == shown(expected), name


@needs_pyarrow
def test_every_recipe_that_travelled_in_format_1_opens():
    found = load(stored("travelling", Packed), BlobStore(FOLDER, at_node=False), words())
    assert_has_the_travelling_values(found)
    assert found["policies"] == [getattr(convoyfl, name) for name in POLICIES]


@needs_pyarrow
def test_every_name_of_ours_in_own_state_of_format_1_opens():
    found = restored("own", {})
    assert_has_the_travelling_values(found)
    for whole, view in found["rows"], found["weights"]:
        whole += 1
        assert view.tolist() == [3, 4]
    assert found["public"] == [getattr(convoyfl, name) for name in PUBLIC]
    assert found["attribute"] is convoyfl.FLSpec.next
    first, second = found["decorators"]
    marked = type("Marked", (), {"a": first(lambda self: 0), "b": second(lambda self: 0)})
    assert steps_of(marked) == {"a": "aggregator", "b": "collaborator"}
    assert found["runtime"].collaborators == ["a"]
    assert type(found["error"]) is StorageError
    assert found["local_class"].average is convoyfl.fedavg
    assert found["loss"].item() == 2
    with pytest.raises(StorageError, match="could not be saved"):
        found["loss"].backward()


@needs_pyarrow
def test_format_1_still_finds_the_objects_that_it_counted_in_private_attributes():
    private = stored_values.private()
    found = restored("found", private)
    assert found.keys() == private.keys()
    assert [name for name in found if found[name] is not private[name][1]] == []


def test_the_stored_values_hold_every_path_in_the_table():
    content = b"".join(path.read_bytes() for path in FOLDER.iterdir())
    for module, ids in names._FORMAT_1.items():
        for name in ids:
            assert msgspec.msgpack.encode([module, name])[1:] in content, (module, name)


@needs_pyarrow
def test_nothing_that_is_newly_sent_or_copied_names_a_module_of_ours(blob_store):
    sent = pack(stored_values.travelling(), blob_store, words())
    assert_has_the_travelling_values(load(sent, blob_store, words()))

    own = stored_values.own()
    del own["loss"], own["local_class"]  # a copy refuses the one, and pickles the other
    packer = Packer(blob_store)
    copied = packer.finish(LocalEncoder(packer, words()).attributes(own))
    tree, buffer = unpack(copied, blob_store)
    assert LocalDecoder(buffer, words(), None).attributes(tree)["public"] == own["public"]

    for packed in sent, copied:
        tree = repr(unpack(packed, blob_store)[0])
        assert names.OURS in tree and "convoyfl" not in tree


def test_a_refusal_advises_the_public_name_and_that_works(trip):
    with pytest.raises(Refused, match=r'trusted_types=\["convoyfl.fedavg"\]'):
        trip(convoyfl.fedavg)
    assert trip(convoyfl.fedavg, ["convoyfl.fedavg"]) is convoyfl.fedavg


@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_an_adapters_stored_names_lead_back_to_it(library):
    adapter = libraries.adapter(library)
    constructors = {**adapter.constructors, **adapter.local_constructors}
    assert {libraries.library_in(name) for name in (*constructors, *adapter.switches)} <= {library}
    for stable_id, make in constructors.items():
        assert names.to_store(make.__module__, make.__qualname__) == (names.OURS, stable_id)
