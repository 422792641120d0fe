"""A federation in virtual time, and the flow that it runs."""

from typing import NamedTuple

from convoyfl.protocol.jobs import Failed
from convoyfl.protocol.messages import Blob, Bundle, Experiment, OwnState, Packed, Submission
from convoyfl.protocol.rules import Rules
from simulation.aggregators import Memory
from simulation.director import Director
from simulation.envoy import Envoy
from simulation.invariants import Invariants
from simulation.network import Agenda, Network

BUNDLE = Bundle([], "flow", "Flow")
RAISED = Failed("exception", "train", "ValueError")
CRASHED = Failed("crash", "train", "SIGSEGV", retry=True)


class Flow(NamedTuple):
    rounds: int
    required: frozenset[str]
    samples: bool  # each round goes to only some of the sites
    pauses: bool  # a plain step follows each join


class World(Agenda):
    """`outcome(site, task)` gives the seconds that a task takes, and a `Failed` or None.

    `step_outcome(run)` does so for an aggregator step, and `mishap()` gives a `Failed` or None for
    each of a site's downloads, commits and starts of a worker.
    """

    def __init__(self, sites, seed=0, tick=0.1):
        super().__init__(seed)
        self.tick = tick
        self.network = Network()
        self.outcome = lambda name, task: (1, None)
        self.step_outcome = lambda run: (0, None)
        self.mishap = lambda: None
        self.notes_tasks = False  # in `invariants.issued`, which is slow with many sites
        self.flows = {}
        self.values = []
        self.invariants = Invariants(self)
        self.director = Director(self)
        self.envoys = {name: Envoy(self, name) for name in sites}

    def pack(self, value):
        """The cores never look inside a state, so a blob's size can stand for a fixed value."""
        self.values.append(value)
        return Packed(Blob("0" * 32, len(self.values) - 1, b""), [])

    def unpack(self, state):
        return self.values[state.skeleton.size]

    def own(self, value):
        return OwnState(self.pack(value), ["private"], [], {})

    def delay(self):
        delays = self.network.delays
        return delays[int(self.random.random() * len(delays))]

    def submit(self, run, sites=None, rounds=1, required=(), samples=False, pauses=False, **rules):
        self.flows[run] = Flow(rounds, frozenset(required), samples, pauses)
        experiment = Experiment(BUNDLE, list(sites or self.envoys), Rules(**rules), "")
        self.director.submit(Submission(run, experiment, self.pack(Memory()), None))

    def state(self, run):
        return self.director.core.find(run) or self.director.stored(run)

    def joins(self, run):
        return ["".join(join) for join in self.unpack(self.state(run).checkpoint).joins]

    def failures(self, run):
        self.director.commit()
        found = (record.event.failure for record in self.director.records if record.run == run)
        return [(failure.origin, failure.kind, failure.round) for failure in found if failure]
