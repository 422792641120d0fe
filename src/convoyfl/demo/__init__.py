"""`convoy demo`: four hospitals train one model, while a site fails and the Director is killed."""

import importlib.util
import threading
import time
from argparse import Namespace

import numpy as np
from numpy.typing import NDArray

from convoyfl.client.progress import say
from convoyfl.demo.diagnosis import ROUNDS, Diagnosis
from convoyfl.errors import ConvoyError
from convoyfl.flow.handle import Run
from convoyfl.flow.participants import Aggregator, Collaborator
from convoyfl.testing import Federation

SITES = ("north", "east", "south", "west")
FAILS_IN_ROUND = {"south": 3}


def main(options: Namespace) -> None:
    if importlib.util.find_spec("sklearn") is None:
        raise ConvoyError(
            "The demo uses data that scikit-learn ships. Install convoyfl with its `demo` extra, "
            "or run: pip install scikit-learn"
        )
    started = time.monotonic()
    held_out, *shares = _split_records(1 + len(SITES))
    sites = [
        Collaborator(name, private_attributes=share | {"fails_in_round": FAILS_IN_ROUND.get(name)})
        for name, share in zip(SITES, shares, strict=True)
    ]
    say("Starting a Director and four Envoys: separate processes, over mutual TLS.")
    with Federation(sites, Aggregator(private_attributes=held_out)) as federation:
        flow = Diagnosis()
        flow.runtime = federation.runtime()
        run = flow.run(mode="async")
        saboteur = threading.Thread(
            target=_kill_director_halfway, args=(federation, run), daemon=True
        )
        saboteur.start()
        run.wait()
        saboteur.join()
    print(
        f"Accuracy on {len(held_out['labels'])} held-out records: {flow.accuracy:.3f} "
        f"({run.round} rounds, {time.monotonic() - started:.1f} s)"
    )


def _kill_director_halfway(federation: Federation, run: Run) -> None:
    for event in run.events():
        if event.kind == "round_joined" and event.round == ROUNDS // 2:
            break
    else:
        return  # the run ended sooner
    say("Killing the Director with SIGKILL, and starting it again.")
    federation.director.kill()
    federation.director.start()


def _split_records(parts: int) -> list[dict[str, NDArray[np.number]]]:
    """The Wisconsin diagnostic breast cancer records (Wolberg, Street and Mangasarian)."""
    from sklearn.datasets import load_breast_cancer

    features, labels = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return [
        {"records": features[rows], "labels": labels[rows]} for rows in np.array_split(order, parts)
    ]
