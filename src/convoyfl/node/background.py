"""Makes sure that nothing in a node fails unseen.

Left to itself, asyncio prints the exception of a task, timer or reader, perhaps much later, and
goes on without it. A node that has lost its watchdog or half of a decision would then look well
and never finish. So such an exception stops the node. That is safe: every decision is committed
before it is acted on, and the next start goes on from the journal.

Code that knows which step or run a fault belongs to catches it first, and fails only that.
"""

import asyncio
import functools
import logging
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LIBRARIES = ("asyncio", "grpc")
_listeners: list[Callable[[BaseException], object]] = []


def start(work: Awaitable[T]) -> asyncio.Future[T]:
    """Run work that nobody will await. If it raises, the node stops."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(_report_failure)
    return future


def vital() -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a plain function: if it raises, the node stops, whatever its caller then does."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                _report(error)
                raise

        return guarded

    return decorate


@contextmanager
def watched(on_fault: Callable[[BaseException], None]) -> Iterator[None]:
    """Call `on_fault`, on the running loop, with each exception that would have gone unseen."""
    loop = asyncio.get_running_loop()
    earlier_hook = threading.excepthook
    _listeners.append(lambda error: loop.call_soon_threadsafe(on_fault, error))
    loop.set_exception_handler(_on_loop_error)
    threading.excepthook = lambda ended: _report(ended.exc_value or ended.exc_type())
    try:
        yield
    finally:
        threading.excepthook = earlier_hook
        loop.set_exception_handler(None)
        _listeners.pop()


def is_stopping_for(error: BaseException) -> bool:
    """Whether this exception has already been reported."""
    return hasattr(error, "stops_the_node")


def _report(error: BaseException) -> None:
    error.stops_the_node = True  # type: ignore[attr-defined]
    if _listeners:
        _listeners[-1](error)
    else:
        logging.getLogger("convoyfl").error("A background task failed.", exc_info=error)


def _report_failure(future: asyncio.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()):
        _report(error)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if error and not _stayed_in_libraries(error):
        _report(error)
    else:  # none of our work was lost, as when gRPC complains of a call that broke
        loop.default_exception_handler(context)


def _stayed_in_libraries(error: BaseException) -> bool:
    """Whether the exception passed through no code but asyncio's and gRPC's."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return all(module.partition(".")[0] in _LIBRARIES for module in modules)
