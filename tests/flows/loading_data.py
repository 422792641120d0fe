import multiprocessing
import os

from convoyfl import FLSpec, aggregator, collaborator


class LoadsInWorkers(FLSpec):
    @aggregator
    def start(self):
        self.sites, self.totals = self.runtime.collaborators, []
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        import torch
        from torch.utils.data import DataLoader

        if not hasattr(self, "_loader"):
            rows = torch.arange(16.0)
            self._loader = DataLoader(
                rows, 4, num_workers=2, persistent_workers=True, collate_fn=torch.stack
            )
        self.total = sum(float(batch.sum()) for batch in self._loader)
        self.loaders = [child.pid for child in multiprocessing.active_children()]
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.totals.append(inputs[0].total)
        self.loaders = inputs[0].loaders
        if len(self.totals) < 3:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


def multiply(rows):
    import torch

    return os.getpid(), float((torch.stack(rows) @ torch.ones(256, 256)).mean())


class ForksLoadersEachRound(LoadsInWorkers):
    """A fork after a thread pool has been at work is what hangs."""

    @collaborator
    def train(self):
        import torch
        from torch.utils.data import DataLoader

        torch.set_num_threads(2)
        rows = torch.ones(256, 256) @ torch.ones(256, 256)
        loader = DataLoader(rows, 64, num_workers=2, persistent_workers=False, collate_fn=multiply)
        pids, means = zip(*loader, strict=True)
        self.total, self.loaders = sum(means), sorted({*getattr(self, "loaders", []), *pids})
        self.next(self.join)
