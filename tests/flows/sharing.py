"""A flow that puts a site's rows in shared memory."""

import os
import time
from multiprocessing import shared_memory

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator


def report_and_wait(rows, folder):
    (folder / "draft").write_text(rows.filename)
    (folder / "draft").rename(folder / "shared")
    time.sleep(600)


def share(how, folder):
    """Leaves the path of the shared rows in `folder/shared`, and never returns."""
    if how == "joblib":
        import joblib

        joblib.Parallel(2)([joblib.delayed(report_and_wait)(np.ones(500_000), folder)])
    if how == "torch":
        import torch

        torch.multiprocessing.set_sharing_strategy("file_system")
        rows = torch.ones(1000).share_memory_()
        name = rows.untyped_storage()._share_filename_cpu_()[1].decode()
    else:
        rows = shared_memory.SharedMemory(create=True, size=1000)
        name = rows.name
    (folder / "draft").write_text(f"/dev/shm/{name.lstrip('/')}")
    (folder / "draft").rename(folder / "shared")
    time.sleep(600)


class Shares(FLSpec):
    def __init__(self, how, folder):
        super().__init__()
        self.how, self.folder = how, folder

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        (self.folder / "worker").write_text(str(os.getpid()))
        share(self.how, self.folder)
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        pass
