"""Runs a site's worker for some rounds, without a federation around it.

Each life is a process of its own, forked from one that has only imported the libraries, so nothing
but the saved state and the working folder passes from one life to the next.
"""

import copy
import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.flow.sides import SiteSide
from convoyfl.flow.spec import FLSpec, RuntimeView, blank
from convoyfl.flow.steps import aggregator, collaborator
from convoyfl.recovery.keeper import OwnStateKeeper, Terms, saved_private_attributes

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pandas", "convoyfl.recovery.keeper"])


class Life(NamedTuple):
    outputs: list
    states: list  # after each round

    @property
    def saved(self):
        return self.states[-1]


class Site:
    """`module` has `build(**arguments)` for the private attributes, and `step(flow)`."""

    def __init__(self, folder, module, path=(), **arguments):
        self.folder = folder
        self.module = module
        self.path = path
        self.arguments = arguments
        self.flows_module = module
        self.work = folder / "work"
        self.blobs = folder / "blobs"
        self.work.mkdir(parents=True)
        self.blobs.mkdir()

    def live(self, rounds, after=None, salt=None, **terms):
        """Rounds are numbers. `after` is the saved state to start from."""
        # Not under pytest's folder: a loader's workers put a socket here, whose path must be short.
        with tempfile.TemporaryDirectory() as temporary:
            return _apart(_live, self, temporary, rounds, after, salt, terms)

    def restarted_after_each(self, rounds):
        outputs = []
        saved = None
        for number in rounds:
            life = self.live([number], saved)
            outputs = outputs + life.outputs
            saved = life.saved
        return outputs

    def exported(self, saved):
        return _apart(_export, self, saved)

    def vocabulary(self):
        sys.path[:0] = map(str, self.path)
        return Vocabulary(self.flows_module, lambda name: False)


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


class _Flow(FLSpec):
    @collaborator
    def work(self):
        self._output = sys.modules[self._module].step(self)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        pass


def _live(site, temporary, rounds, after, salt, terms):
    sys.dont_write_bytecode = True  # tests edit a module within a second
    multiprocessing.set_start_method("fork", force=True)  # as in a real worker
    os.chdir(site.work)
    tempfile.tempdir = os.environ["TMPDIR"] = temporary

    def load():
        module = importlib.import_module(site.module)
        return blank(_Flow, RuntimeView(["a"]), {}), lambda: module.build(**site.arguments)

    terms = {"source": "first", "seed": b"seed", "accept_command": "convoy accept"} | terms
    terms = Terms(after, Path.cwd(), site.folder / "first-files", **terms)
    keeper = OwnStateKeeper(load, BlobStore(site.blobs), site.vocabulary(), terms)
    keeper.require_whole()
    side = SiteSide(keeper.flow, keeper.private)
    life = Life([], [])
    for number in rounds:
        vars(keeper.flow).update(round=number, _module=site.module)
        with keeper.reseeded(salt) if salt and not life.states else nullcontext():
            side.run("work")
        life.outputs.append(copy.deepcopy(vars(keeper.flow).pop("_output")))
        life.states.append(keeper.save(vars(keeper.flow), []))
    return life


def _export(site, saved):
    return saved_private_attributes(saved, BlobStore(site.blobs, at_node=False), site.vocabulary())
