"""The Collaborator: decode a task, run the site's steps, encode the result."""

import time
from contextlib import nullcontext

from convoyfl.codec.decoder import load
from convoyfl.codec.vocabulary import dotted
from convoyfl.flow.sides import SiteSide
from convoyfl.flow.transitions import filtered_out
from convoyfl.protocol.jobs import Setup, TaskDone, Work
from convoyfl.protocol.messages import Task, encode, new_hash
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.role import Role


class CollaboratorRole(Role):
    """Holds one site's copy of the flow from round to round."""

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        super().__init__(setup, pulse)
        self._flow.input = setup.site or ""
        self._side = SiteSide(self._flow, self._own.private, pulse.enter)

    def do(self, job: Work) -> TaskDone:
        side = self._side
        task = job.task
        fingerprint = self._receive(task)
        # If two different results left with the same random numbers, subtracting one from the other
        # would cancel the flow's privacy noise.
        is_another_task = job.released not in (None, fingerprint)
        with self._own.reseeded(fingerprint.encode()) if is_another_task else nullcontext():
            started = time.monotonic()
            join = side.run(task.step)
            seconds = time.monotonic() - started
        self._pulse.finish()
        self._guard.protect(side.private)
        public = side.public()
        state = self._pack(public, self._guard)
        own = self._own.save(vars(self._flow), [])
        attributes = {name: dotted(type(value)) for name, value in public.items()}
        metrics = side.take_metrics()
        return TaskDone(join, state, own, metrics, seconds, attributes, fingerprint=fingerprint)

    def _receive(self, task: Task) -> str:
        """Lay the task's attributes over the site's. Returns the task's fingerprint."""
        code = self._setup.experiment.site_code
        content = new_hash(encode((code, self._own.build, task.step, task.filter)))
        sent = load(task.state, self._blob_store, self._vocabulary, content=content)
        self._own.require_whole(
            lambda name: name in sent or bool(filtered_out([name], task.filter))
        )
        if task.seed:
            vars(self._flow).update(self._load(task.seed))
        self._side.receive(sent, task.filter)
        self._blob_store.settle()
        return content.hexdigest()
