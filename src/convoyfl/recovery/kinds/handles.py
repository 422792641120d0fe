"""Objects that stand for something outside Python's own memory: locks, databases, threads."""

import contextvars
import gc
import os
import queue
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from convoyfl.codec.walk import has_base
from convoyfl.messages import new_hash
from convoyfl.recovery import rebuilding
from convoyfl.recovery.kinds.base import (
    Absent,
    Kind,
    Unsavable,
    advanced_iterator,
    cannot_be_saved,
    is_among,
)
from convoyfl.recovery.kinds.files import HASHED_UP_TO, fingerprint_of_file
from convoyfl.recovery.kinds.objects import digest_of_pickle

# Any state that matters in these lies outside the process, so the callable's new one will do.
_SERVICES = (
    "_socket.socket",
    "_ssl._SSLContext",
    "asyncio.events.AbstractEventLoop",
    "boto3.",
    "botocore.",
    "concurrent.futures._base.Executor",
    "httpx.Client",
    "joblib.parallel.Parallel",
    "lmdb.",
    "builtins.Environment",  # lmdb's, which names no module
    "logging.Handler",
    "multiprocessing.pool.Pool",
    "multiprocessing.synchronize.SemLock",
    "psycopg.",
    "psycopg2.",
    "pymongo.",
    "pymysql.",
    "pyodbc.",
    "redis.",
    "requests.sessions.Session",
    "sqlalchemy.engine.base.Connection",
    "sqlalchemy.engine.base.Engine",
    "urllib3.",
    "weakref.finalize",
)
# These have no state at all, though they cannot be copied.
_STATELESS = (
    "_struct.Struct",
    "builtins.PyCapsule",
    "builtins.builtin_function_or_method",
    "builtins.code",
    "builtins.getset_descriptor",
    "builtins.member_descriptor",
    "builtins.module",
    "posix.DirEntry",
    "random.SystemRandom",
    "re.Match",
    "torch.ScriptFunction",
    "torch.ScriptMethod",
    "torch.jit.ScriptFunction",
    *("torch.ConcreteModuleType", "torch.ModuleDict", "torch.ParameterDict", "torch.BufferDict"),
)


class Service(Kind):
    """The callable may make one, but one that a step made cannot be made again."""

    name = "service"
    is_handle = True

    def arguments(self, value: Any) -> Sequence[Any]:
        raise cannot_be_saved(value)


class Opaque(Service):
    """Shows nothing of its state. That no change can be seen does not mean that there was none."""

    def doubt(self, value: Any) -> Unsavable | None:
        return cannot_be_saved(value)


class Watched(Service):
    """Shows whether it has changed, but cannot be put back."""

    has_signature = True

    def __init__(self, signature: Callable[[Any], object]) -> None:
        super().__init__()
        self._signature = signature

    def signature(self, value: Any) -> object:
        try:
            return self._signature(value)
        except ValueError:
            return "closed"


class Source(Service):
    """Data that steps only read. `digest` tells it from other data."""

    def __init__(self, digest: Callable[[Any], object]) -> None:
        super().__init__()
        self._digest = digest

    def fingerprint(self, value: Any) -> object:
        return self._digest(value)


class Cursor(Watched):
    """A database's. Nothing shows how many of its query's rows are still to be fetched."""

    def doubt(self, value: Any) -> Unsavable | None:
        return cannot_be_saved(value) if value.description else None


class MemoryMap(Watched):
    def fingerprint(self, value: Any) -> object:
        return value.closed or len(value) > HASHED_UP_TO or new_hash(value).digest()


def _state_of_map(memory: Any) -> object:
    with memoryview(memory) as view:
        is_hashed = not view.readonly and len(view) <= HASHED_UP_TO
    return memory.tell(), is_hashed and new_hash(memory).digest()


def _digest_of_matrix(matrix: Any) -> object:
    return digest_of_pickle([matrix.get_data(), matrix.get_label(), matrix.get_weight()])


class TemporaryFolder(Service):
    """It goes with its worker, so the files that steps put there are state."""

    name = "TemporaryDirectory"
    is_patchable = True
    has_signature = True

    def signature(self, value: Any) -> object:
        return [(path, path.stat().st_mtime_ns) for path in self._files(value)]

    def fingerprint(self, value: Any) -> object:
        return None

    def filling(self, value: Any) -> Sequence[Any]:
        files = self._files(value)
        return [{str(path.relative_to(value.name)): path.read_bytes() for path in files}]

    def fill(self, value: Any, filling: list[Any]) -> None:
        for path in self._files(value):
            path.unlink()
        for name, content in filling[0].items():
            Path(value.name, name).parent.mkdir(parents=True, exist_ok=True)
            Path(value.name, name).write_bytes(content)

    @staticmethod
    def _files(value: Any) -> list[Path]:
        return sorted(path for path in Path(value.name).rglob("*") if path.is_file())


class Rebuilt(Kind):
    """What `rebuilt` returned."""

    name = "rebuilt"
    is_handle = True

    def arguments(self, value: Any) -> Sequence[Any]:
        return rebuilding.recipe_of(value)

    def make(self, *arguments: Any) -> Any:
        factory, positional, keywords = arguments
        return rebuilding.rebuilt(factory, *positional, **keywords)


class EventWriter(Kind):
    """TensorBoard's. Lightning makes one where the flow could not wrap it in `rebuilt`."""

    name = "SummaryWriter"
    is_handle = True
    is_output = True

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), os.path.abspath(getattr(value, "log_dir", None) or value.logdir)]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](arguments[1])

    def flush(self, value: Any) -> Any:
        value.flush()


class Lock(Kind):
    """Between steps no thread of the flow holds one, so a new one is as good."""

    name = "lock"
    is_handle = True

    def arguments(self, value: Any) -> Sequence[Any]:
        if type(value) is _LOCK and value.locked():
            raise cannot_be_saved(value)
        return [type(value) is _LOCK]

    def make(self, *arguments: Any) -> Any:
        return threading.Lock() if arguments[0] else threading.RLock()


class FinishedThread(Kind):
    """Such as the one that drew a progress bar."""

    name = "finished thread"
    is_handle = True

    def make(self, *arguments: Any) -> Any:
        thread = threading.Thread()
        thread.start()
        thread.join()
        return thread


def choose_for_thread(value: threading.Thread) -> Kind:
    return FINISHED_THREAD if value.ident and not value.is_alive() else OPAQUE


class Queue(Kind):
    name = "queue.SimpleQueue"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        items = [value.get() for _ in range(value.qsize())]
        self.fill(value, items)
        return items

    def make(self, *arguments: Any) -> Any:
        return queue.SimpleQueue()

    def fill(self, value: Any, filling: list[Any]) -> None:
        for _ in range(value.qsize()):
            value.get()
        for item in filling:
            value.put(item)


class Variable(Service):
    name = "context variable"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        return [value.get(Absent)]

    def fill(self, value: Any, filling: list[Any]) -> None:
        if filling[0] is not Absent:
            value.set(filling[0])


class Suspended(Kind):
    """What a function with `yield` returns. Python has no way to save its frame."""

    name = "generator"
    has_signature = True
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        parts = gc.get_referents(value)
        return [each for each in parts if not isinstance(each, types.FrameType | types.CodeType)]

    def signature(self, value: Any) -> object:
        return value.gi_frame and value.gi_frame.f_lasti

    def fingerprint(self, value: Any) -> object:
        return None  # an offset into code, which a resume may edit

    def arguments(self, value: Any) -> Sequence[Any]:
        if value.gi_frame is not None:
            raise advanced_iterator()
        return []

    def make(self, *arguments: Any) -> Any:
        return (each for each in "")  # like the finished one


class Database(Kind):
    """An SQLite connection. A database in memory is state; one in a file lies outside."""

    name = "sqlite3.Connection"
    is_patchable = True
    has_signature = True
    is_handle = True

    def signature(self, value: Any) -> object:
        if (files := self._files(value)) is None:
            return "closed"
        if files == [""]:
            versions = (self._ask(value, f"PRAGMA {each}_version") for each in ("schema", "user"))
            return value.in_transaction, value.total_changes, *versions
        return value.in_transaction, len(files), "" in files and value.total_changes

    def fingerprint(self, value: Any) -> object:
        return new_hash(self._content(value) or b"").digest()

    def arguments(self, value: Any) -> Sequence[Any]:
        raise cannot_be_saved(value)

    def filling(self, value: Any) -> Sequence[Any]:
        if (files := self._files(value)) is None:
            return [False, None]
        if value.in_transaction:
            raise Unsavable(
                "is a database with a transaction under way, which cannot be saved.",
                "Call its commit() before the step ends.",
            )
        if len(files) > 1:
            raise Unsavable(
                "is a database with temporary or attached tables, which cannot be saved.",
                "Drop or detach them before the step ends.",
            )
        return [True, self._content(value)]

    def fill(self, value: Any, filling: list[Any]) -> None:
        is_open, content = filling
        if not is_open:
            value.close()
        elif content:
            value.deserialize(content)

    def _content(self, value: Any) -> bytes | None:
        has_pages = self._files(value) == [""] and self._ask(value, "PRAGMA page_count") != [(0,)]
        return bytes(value.serialize()) if has_pages else None

    def _files(self, value: Any) -> list[str] | None:
        """The file of each of its databases, which is empty for one in memory."""
        import sqlite3

        try:
            rows = self._ask(value, "PRAGMA database_list")
        except sqlite3.ProgrammingError:
            return None
        has_temporary = self._ask(value, "SELECT 1 FROM sqlite_temp_master LIMIT 1")
        files = (file for _, name, file in rows if name != "temp" or has_temporary)
        return [file if os.path.isabs(file) else "" for file in files]  # `deserialize` names it x

    @staticmethod
    def _ask(value: Any, query: str) -> list[Any]:
        cursor = value.cursor()
        cursor.row_factory = None
        return cursor.execute(query).fetchall()  # type: ignore[no-any-return]


class Hdf5(Kind):
    """A file, group or data set of h5py. Data sets often open theirs at the first read."""

    name = "h5py"
    is_handle = True
    is_output = True

    def flush(self, value: Any) -> Any:
        if value and value.file.mode != "r":
            value.file.flush()

    def fingerprint(self, value: Any) -> object:
        is_data = value and value.file.mode == "r"
        return fingerprint_of_file(value.file.filename) if is_data else None

    def arguments(self, value: Any) -> Sequence[Any]:
        if not value or value.file.mode != "r":
            raise cannot_be_saved(value)
        return [value.file.filename, value.name]

    def make(self, *arguments: Any) -> Any:
        import h5py

        path, name = arguments
        return h5py.File(path, "r") if name == "/" else h5py.File(path, "r")[name]


class Sentinel(Kind):
    """A bare `object()`, which has nothing but its identity."""

    name = "object"

    def make(self, *arguments: Any) -> Any:
        return object()


def kind_for(kind: type) -> Kind | None:
    if kind in _BY_TYPE:
        return _BY_TYPE[kind]
    for base, found in _BY_BASE.items():
        if has_base(kind, base):
            return found
    return SERVICE if is_among(kind, _SERVICES) or is_among(kind, _STATELESS) else None


_LOCK = type(threading.Lock())

SERVICE = Service()
OPAQUE = Opaque()
FINISHED_THREAD = FinishedThread()
REBUILT = Rebuilt()
SENTINEL = Sentinel()

_BY_TYPE: dict[type, Kind] = {
    _LOCK: Lock(),
    type(threading.RLock()): Lock(),
    queue.SimpleQueue: Queue(),
    contextvars.ContextVar: Variable(),
    types.GeneratorType: Suspended(),
}
_BY_BASE: dict[str, Kind] = {
    "sqlite3.Connection": Database(),
    "sqlite3.Cursor": Cursor(lambda cursor: cursor.description),
    "h5py._hl.base.HLObject": Hdf5(),
    "_hashlib.HASH": Watched(lambda hasher: hasher.digest()),
    "tensorboardX.writer.SummaryWriter": EventWriter(),
    "torch.utils.tensorboard.writer.SummaryWriter": EventWriter(),
    "mmap.mmap": MemoryMap(_state_of_map),
    "tempfile.TemporaryDirectory": TemporaryFolder(),
    "pyarrow.parquet.core.ParquetFile": Source(
        lambda file: digest_of_pickle(file.metadata.to_dict())
    ),
    "xgboost.core.DMatrix": Source(_digest_of_matrix),
}
