"""The Collaborator: decode a task, run the site's steps, encode the result."""

import time

from msgspec.structs import replace

from convoyfl.codec.vocabulary import dotted
from convoyfl.flow.sides import SiteSide
from convoyfl.flow.transitions import filtered_out
from convoyfl.jobs import (
    Setup,
    TaskDone,
)
from convoyfl.messages import Task
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.role import Role


class CollaboratorRole(Role):
    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        super().__init__(setup, pulse)
        self._flow.input = setup.site or ""
        self._side = SiteSide(self._flow, self._own.private, pulse.enter)
        self._source = setup.experiment.bundle.source_hash

    def work(self, task: Task) -> TaskDone:
        side = self._side
        self._receive(task)
        started = time.monotonic()
        join = side.run(task.step)
        seconds = time.monotonic() - started
        self._pulse.finish()
        self._guard.protect(side.private)
        public = side.public()
        state = self._pack(public, self._guard)
        own = replace(self._own.save(vars(self._flow), []), source=self._source)
        attributes = {name: dotted(type(value)) for name, value in public.items()}
        return TaskDone(join, state, own, side.take_metrics(), seconds, attributes)

    def _receive(self, task: Task) -> None:
        sent = self._load(task.state)
        self._own.require_whole(
            lambda name: name in sent or bool(filtered_out([name], task.filter))
        )
        if task.seed:
            vars(self._flow).update(self._load(task.seed))
        self._side.receive(sent, task.filter)
        self._shelf.settle()
