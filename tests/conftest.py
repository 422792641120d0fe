import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from support import until_all_wait

from convoyfl import Collaborator
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.testing import Federation

settings.register_profile(
    "convoy", deadline=None, suppress_health_check=list(HealthCheck), database=None
)
settings.load_profile("convoy")


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one process would end up running them alone."""
    items.sort(key=lambda item: item.path.name != "test_size.py")


def _sites(names):
    return [Collaborator(name, private_attributes={"gain": i + 1}) for i, name in enumerate(names)]


@pytest.fixture(scope="session")
def _lasting_federation():
    with Federation(_sites("abc"), faulty_links=True) as federation:
        yield federation


@pytest.fixture
def federation(_lasting_federation):
    """Sites a, b and c. Every test shares it, so each also shows that no run leaves a trace."""
    shared = _lasting_federation
    yield shared
    for envoy in shared.envoys.values():
        envoy.link.bytes_per_second = None
        envoy.restore()
    for node in (shared.director, *shared.envoys.values()):
        node.signal(signal.SIGCONT)
        if not node.is_running:
            node.start()
    for run in shared.runtime().runs():
        run.stop()
    until_all_wait(shared)


@pytest.fixture
def new_federation(tmp_path):
    with ExitStack() as stack:

        def make(sites="ab", **options):
            sites = _sites(sites) if isinstance(sites, str) else sites
            options.setdefault("folder", tmp_path / "federation")
            return stack.enter_context(Federation(sites, **options))

        yield make


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def blob_store(tmp_path):
    (tmp_path / "blobs").mkdir()
    return BlobStore(tmp_path / "blobs")


@pytest.fixture
def vocabulary(request):
    """Makes one in which the test's own module stands for the flow's."""
    return lambda trusted=(): Vocabulary(request.module.__name__, lambda module: False, (), trusted)


@pytest.fixture
def trip(blob_store, vocabulary):
    def there_and_back(value, trusted=()):
        packed = pack({"x": value}, blob_store, vocabulary(trusted))
        blob_store.settle()
        return load(packed, BlobStore(blob_store.folder), vocabulary(trusted))["x"]

    return there_and_back
