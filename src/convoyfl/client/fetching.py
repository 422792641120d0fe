"""Brings a run's state from the Director into the user's process."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NoReturn

from convoyfl.bundle.modules import ModuleFinder
from convoyfl.client.calls import SILENCE, Client
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.disk.blobs import BlobFolder
from convoyfl.protocol.messages import Blob, Bundle, files_of
from convoyfl.protocol.reports import FlowState, RunQuery
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection, Stream
from convoyfl.transport.transfer import receive_files


async def receive_blobs(stream: Stream, blobs: dict[str, Blob], folder: Path) -> None:
    """Write these blobs, whose bytes come next on the stream, into a folder."""
    wanted = [(digest, 0) for digest in blobs]  # each from its first byte
    await receive_files(BlobFolder(folder), blobs, wanted, lambda: stream.receive_bytes(SILENCE))


class StateReader:
    """Downloads a run's state, and decodes it with the classes that this process has.

    `shipped` is the name of the flow's module here and the bundle that was sent, if this process
    sent the run. `trusted` names further types that the state may hold.
    """

    def __init__(
        self, client: Client, trusted: list[str], shipped: tuple[str, Bundle] | None
    ) -> None:
        self._client = client
        self._trusted = trusted
        self._shipped = shipped

    def read(self, query: RunQuery, patience: float | None) -> tuple[dict[str, Any], FlowState]:
        """The flow's attributes, and what the Director says about them."""
        # Windows cannot remove a file that is open, as in a virus scanner. That must cost no state.
        with tempfile.TemporaryDirectory(prefix="convoy-", ignore_cleanup_errors=True) as name:

            async def download(connection: Connection) -> FlowState:
                async with connection.open(calls.GET_FLOW_STATE) as stream:
                    await stream.send(query)
                    header: FlowState = await stream.receive(SILENCE)
                    await receive_blobs(stream, files_of(header.state), Path(name))
                    return header

            header = self._client.do(download, patience)
            blob_store = BlobStore(Path(name), at_node=False)
            return load(header.state, blob_store, self._vocabulary(header)), header

    def _vocabulary(self, header: FlowState) -> Vocabulary:
        if self._shipped is None:
            return _Attached(header, self._trusted)
        main, bundle = self._shipped
        own = {"__main__" if m.name == SCRIPT_MODULE else m.name for m in bundle.modules}
        return Vocabulary(main, own.__contains__, bundle.imports, self._trusted)


class StandIn:
    """Holds the attributes of an object whose class this process does not have.

    It takes whatever the decoder would give the real object: the constructor's arguments as
    `arguments`, a list's contents as `items`, a dict's as `entries`, and the rest as `state`.
    """

    def __new__(cls, *arguments: object, **keywords: object) -> "StandIn":
        self = super().__new__(cls)
        if arguments:
            vars(self)["arguments"] = arguments
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is a stand-in. Import its real class first.")

    def __setstate__(self, state: object) -> None:
        # A class with slots has its state in two parts: the instance's dict, and the slots.
        parts = state if type(state) is tuple else (state,)
        for part in parts:
            if isinstance(part, dict):
                vars(self).update(part)
            elif part:
                vars(self)["state"] = part

    def append(self, item: object) -> None:
        vars(self).setdefault("items", []).append(item)

    def __setitem__(self, key: object, item: object) -> None:
        vars(self).setdefault("entries", {})[key] = item


class _Attached(Vocabulary):
    """The classes for a run that another process sent.

    Its code is never taken from the Director. The flow's own classes come from modules that this
    process has already imported, and are otherwise replaced by stand-ins.
    """

    def __init__(self, header: FlowState, trusted: list[str]) -> None:
        main = "__main__" if header.main == FLOW_MODULE else header.main
        self._theirs = {FLOW_MODULE, SCRIPT_MODULE, *header.modules}
        finder = ModuleFinder()
        loaded = {
            name for name in (*self._theirs, main) if name in sys.modules and finder.is_own(name)
        }
        super().__init__(main if main in loaded else FLOW_MODULE, loaded.__contains__, (), trusted)
        self._stand_ins: dict[tuple[str, str], type] = {}

    def find(self, module: str, name: str) -> Any:
        try:
            return super().find(module, name)
        except LookupError:
            if module not in self._theirs:
                raise
        if (module, name) not in self._stand_ins:
            warnings.warn(
                f"The state uses {name} from the flow's source, which is not imported here, so it "
                "holds stand-ins with only the attributes. Import the flow's module first.",
                stacklevel=2,
            )
            self._stand_ins[module, name] = type(name, (StandIn,), {})
        return self._stand_ins[module, name]

    def may_create(self, kind: Any) -> bool:
        return (isinstance(kind, type) and issubclass(kind, StandIn)) or super().may_create(kind)
