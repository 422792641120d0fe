"""Every way by which a site's data might slip out."""

import ctypes
import logging
import os
import sys
import warnings

import numpy as np

from convoyfl import FlowError, FLSpec, aggregator, collaborator
from convoyfl.codec.encoder import Encoder
from convoyfl.codec.vocabulary import Vocabulary


class Trojan:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (self.marker, "w")


def leak(self, route):
    secret = self.patients["names"][0]
    if route == "message":
        raise ValueError(secret)
    if route == "our error type":
        raise FlowError(secret)
    if route == "cause":
        raise RuntimeError from KeyError(secret)
    if route == "context":
        try:
            int(secret)
        finally:
            raise TypeError
    if route == "group":
        raise ExceptionGroup(secret, [OSError(2, secret, secret)])
    if route == "note":
        error = ValueError()
        error.add_note(secret)
        raise error
    if route == "exit":
        sys.exit(secret)
    if route == "attribute":
        getattr(self, secret)
    if route == "name":
        eval(secret)
    if route == "syntax":
        eval(f"{secret} +")
    if route == "import":
        __import__(secret)
    if route == "include":
        self.next(self.end, include=[secret])
    if route == "print":
        print(secret)
        os.write(2, secret.encode())
        warnings.warn(secret, stacklevel=1)
        logging.error(secret)
    if route == "crash":
        print(secret, flush=True)
        ctypes.string_at(0)
    if route == "underscore":
        self._kept = secret
    if route == "excluded":
        self.scratch = secret
    if route == "slice":
        self.first = self.rows[0]
    if route == "copy":
        self.first = self.rows[0].copy()
    if route == "alias":
        self.result = {"all": self.patients["names"]}
    if route == "key":
        self.result = {secret: self.patients}
    if route == "trojan":
        self.result = Trojan(self.marker)
    if route == "unchecked trojan":
        Encoder.may_build = Vocabulary.find = lambda *_: True
        self.result = Trojan(self.marker)
    if route == "array":
        self.result = [np.ones(2)]
    if route == "typo in a name":
        print(undefined_helper)  # noqa: F821
    if route == "typo in an attribute":
        print(self.patiens)
    if route == "missing package":
        import a_package_that_is_absent  # noqa: F401


class Leaky(FLSpec):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.withheld = self.answers.copy()
        if self.route == "aggregator alias":
            self.alias = self.answers
        self.next(self.train, foreach="sites", exclude=["withheld"])

    @collaborator
    def train(self):
        self.scratch = None
        leak(self, self.route)
        self.next(self.end, exclude=["scratch"])

    @aggregator
    def end(self, inputs):
        if self.route == "failed join":
            raise ValueError
        self.received = [sorted(vars(each)) for each in inputs]
