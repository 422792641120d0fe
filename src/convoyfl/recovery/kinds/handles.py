"""Objects that stand for something outside Python's own memory: locks, threads, connections."""

import contextvars
import gc
import logging
import os
import queue
import random
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from convoyfl.recovery import rebuilding
from convoyfl.recovery.kinds.base import (
    Absent,
    Kind,
    Unsavable,
    advanced_iterator,
    cannot_be_saved,
    is_among,
)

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
    "multiprocessing.pool.Pool",
    "multiprocessing.synchronize.SemLock",
    "psycopg.",
    "psycopg2.",
    "pymongo.",
    "pymysql.",
    "pyodbc.",
    "redis.",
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
    "re.Match",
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


class BuiltHandler(Service):
    """One of `logging`'s that the build has made, and makes again."""

    def held_by(self, holders: Sequence[Any]) -> Kind:
        return NEW_HANDLER


class NewHandler(Kind):
    """One that a step has made. Its constructor is passed by, as that may empty its file."""

    name = "logging.Handler"
    is_handle = True

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value)]

    def filling(self, value: Any) -> Sequence[Any]:
        return [{name: each for name, each in vars(value).items() if name != "lock"}]

    def make(self, *arguments: Any) -> Any:
        handler = object.__new__(arguments[0])
        logging.Handler.__init__(handler)
        return handler

    def fill(self, value: Any, filling: list[Any]) -> None:
        vars(value).update(filling[0])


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


class SystemChance(Kind):
    """It only asks the system, so it has no state."""

    name = "random.SystemRandom"

    def make(self, *arguments: Any) -> Any:
        return random.SystemRandom()


class Sentinel(Kind):
    """A bare `object()`, which has nothing but its identity."""

    name = "object"

    def make(self, *arguments: Any) -> Any:
        return object()


def is_service(kind: type) -> bool:
    return is_among(kind, _SERVICES) or is_among(kind, _STATELESS)


_LOCK = type(threading.Lock())

SERVICE = Service()
OPAQUE = Opaque()
NEW_HANDLER = NewHandler()
FINISHED_THREAD = FinishedThread()
REBUILT = Rebuilt()
SENTINEL = Sentinel()
EVENT_WRITER = EventWriter()

BY_TYPE: dict[type, Kind] = {
    _LOCK: Lock(),
    type(threading.RLock()): Lock(),
    queue.SimpleQueue: Queue(),
    random.SystemRandom: SystemChance(),
    contextvars.ContextVar: Variable(),
    types.GeneratorType: Suspended(),
}
BY_BASE: dict[str, Kind] = {
    "_hashlib.HASH": Watched(lambda hasher: hasher.digest()),
    "logging.Handler": BuiltHandler(),
    "tensorboardX.writer.SummaryWriter": EVENT_WRITER,
}
