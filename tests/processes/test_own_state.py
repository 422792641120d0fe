"""A restart brings back whatever steps have changed, wherever it lies, or fails by name."""

import random

import pytest
from flows import kept
from support.lives import Site

from convoyfl.errors import StorageError

ROUNDS = [1, 2, 3, 4]


def sites(tmp_path, plan):
    return (Site(tmp_path / name, "flows.kept", plan=plan) for name in ("calm", "restarted"))


def is_exact(name, place):
    return name in kept.EXACT and (name not in kept.BUILT_ONLY or place in kept.PLACES[:3])


@pytest.mark.parametrize("place", kept.PLACES)
def test_everything_ordinary_comes_back_after_each_of_several_restarts(place, tmp_path):
    calm, restarted = sites(tmp_path, [(n, [], place) for n in kept.EXACT if is_exact(n, place)])
    life = calm.live(ROUNDS)
    assert life.saved.unsaved == {}
    first, second = life.outputs[:2]
    assert [name for name in first if first[name] == second[name]] == []
    for expected, got in zip(life.outputs, restarted.restarted_after_each(ROUNDS), strict=True):
        assert got == expected


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, "private") for name in kept.LOUD]
    + [(name, "step's own") for name in (*kept.LOUD, *sorted(kept.BUILT_ONLY))],
)
def test_what_cannot_come_back_fails_the_restart_by_its_inner_name(name, place, tmp_path):
    site, _ = sites(tmp_path, [(name, ["instance", "dict"], place)])
    saved = site.live([1]).saved
    outer = r"self\.thing_0" if place == "private" else r"self\._own\['thing_0'\]"
    with pytest.raises(StorageError, match=rf"{outer}\['k'\]\.content\S* is a"):
        site.live([2], saved)


@pytest.mark.parametrize("seed", range(40))
def test_any_mixture_gives_the_same_result_or_fails_by_name(seed, tmp_path):
    chance = random.Random(seed)
    names = chance.choices(list(kept.EXACT), k=12) + chance.sample(list(kept.LOUD), seed % 4 == 0)
    plan = [
        (
            name,
            chance.choices(list(kept.WRAPPERS), k=chance.randrange(5)),
            chance.choice(kept.PLACES),
        )
        for name in names
    ]
    calm, restarted = sites(tmp_path, plan)
    expected, split = calm.live(ROUNDS).outputs, chance.randrange(1, len(ROUNDS))
    before = restarted.live(ROUNDS[:split])
    if loud := [at for at, (name, _, place) in enumerate(plan) if not is_exact(name, place)]:
        with pytest.raises(StorageError, match="|".join(rf"thing_{at}\b" for at in loud)):
            restarted.live(ROUNDS[split:], before.saved)
    else:
        assert before.outputs + restarted.live(ROUNDS[split:], before.saved).outputs == expected
