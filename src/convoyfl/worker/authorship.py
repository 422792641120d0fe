"""Tells convoyfl's code and messages from everyone else's.

A message that convoyfl wrote about the flow or its storage holds no data, so it may leave a site.
The exception's type cannot show that alone, since a step can raise `FlowError(row)` too. Nothing
here depends on how the package's own files are named or arranged.
"""

import os
import traceback
from types import CodeType, FrameType

import convoyfl
from convoyfl.errors import FlowError, StorageError
from convoyfl.flow.spec import Runtime, RuntimeView

_PACKAGE = os.path.dirname(convoyfl.__file__) + os.sep


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_our_message(error: BaseException) -> bool:
    """Whether convoyfl wrote the error's message, about this worker's own run.

    All three must hold:

    - It is a `FlowError` or a `StorageError`. Our other errors quote what others have said.
    - Our code raised it.
    - It did not come out of another run that a step started or followed. The errors of a runtime
      are written for a user's eyes, and may quote anything that the step gave it.
    """
    if not isinstance(error, FlowError | StorageError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not is_our_code(frames[-1].f_code):
        return False
    return not any(map(_serves_another_run, frames))


def _serves_another_run(frame: FrameType) -> bool:
    """Whether the frame is a method of a runtime or of a run's handle."""
    if not is_our_code(frame.f_code):
        return False
    owner = type(frame.f_locals.get("self"))
    if issubclass(owner, Runtime):
        return not issubclass(owner, RuntimeView)  # which is what steps see of their own run
    # By its public name: a worker does not import it, and a failing one may be unable to.
    return any(base.__name__ == "Run" for base in owner.__mro__)
