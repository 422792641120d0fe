"""A Director's journal in memory. It shows each commit to the invariants."""

from contextlib import contextmanager

import msgspec

from convoyfl.core.director.commands import Record
from convoyfl.core.director.recollection import Recollection
from convoyfl.core.director.state import RunState
from convoyfl.protocol.messages import ENDED, Settlement, encode

_decode = msgspec.msgpack.Decoder(RunState).decode


class Ignored:
    """Stands in for what decides nothing: files, and the stored history."""

    def _ignore(self, *arguments):
        pass

    sweep_at_start = after_step = add = forget = _ignore

    def last_number(self, run):
        return 0


class Journal:
    """Takes the place of the real `Journal`. All of it outlives a crash but the open commit."""

    history = Ignored()

    def __init__(self, director):
        self.runs = {}  # encoded, in the order of the queue
        self.records = []  # every event that has been committed
        self._director = director
        self._recollections = {}
        self._deleted = {}
        self._completed = {}  # decoded once, since every site may ask about these
        self._saved = {}
        self._unwritten = []

    def copy(self):
        return dict(self.runs), dict(self._recollections), dict(self._deleted)

    def restore(self, copy):
        self.runs, self._recollections, self._deleted = map(dict, copy)
        states = map(_decode, self.runs.values())
        self._completed = {state.id: state for state in states if state.status == "completed"}

    # Writing

    def observe(self, run, event):
        """The history leaves some events out, so the invariants get them from the recorder."""
        self._unwritten.append(Record(run, event))

    def lose_what_is_uncommitted(self):
        self._unwritten = []

    @contextmanager
    def transaction(self):
        self._director.may_crash_here()
        self._saved = {}
        yield
        self._director.world.invariants.committed(self._saved, self._unwritten)
        self.records += self._unwritten
        self._unwritten = []

    def add_run(self, state, experiment):
        self.runs.pop(state.id, None)  # so that its next save puts it at the end

    def save_run(self, state, summary, recollection):
        self._saved[state.id] = state
        self.runs[state.id] = encode(state)
        self._recollections[state.id] = recollection
        if state.status == "completed":
            self._completed[state.id] = state

    def delete_run(self, state):
        del self.runs[state.id]
        self._completed.pop(state.id, None)
        self._deleted[state.id] = state

    def hold_reserve(self):
        """This disk has no size."""

    spend_reserve = hold_reserve

    # Reading

    def run(self, run):
        return self._completed.get(run) or _decode(self.runs[run])

    def runs_to_recover(self):
        return [state for state in map(self.run, self.runs) if state.status not in ENDED]

    def recollection(self, run):
        return self._recollections.get(run) or Recollection()

    def settlement(self, run, site):
        state = self._completed.get(run) or self._deleted.get(run)
        if state is None:
            return None
        return Settlement(run, state.members[site].base if site in state.members else None)
