"""A flow that says things which a page must not take for markup."""

import time

from convoyfl import FLSpec, aggregator, collaborator, log_metrics

MARKUP = '</pre></title><img id="planted" src="data:," onerror="document.title=1"><b>bold</b>'


class Watched(FLSpec):
    """Site b fails in round 2, c needs a second try in round 1, and a holds rounds 2 and 3."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.round = folder, 1

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        print(MARKUP)
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        if (self.input, self.round) == ("c", 1) and not (self.folder / "tried").exists():
            (self.folder / "tried").touch()
            raise ConnectionResetError
        if (self.input, self.round) == ("b", 2):
            raise ValueError('<img id="planted" src="data:,">')
        while self.input == "a" and self.round > 1 and not (self.folder / f"{self.round}").exists():
            time.sleep(0.01)
        log_metrics(loss=self.gain / self.round, **{MARKUP: 1})
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.round += 1
        if self.round <= 3:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self): ...
