"""Federated averaging of arrays, tensors, their containers and libraries' models."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

from convoyfl.aggregation.blame import BadModel, is_same_memory, with_site_names
from convoyfl.aggregation.means import Mean, RunningMean
from convoyfl.aggregation.trees import Tree, are_plain_and_alike, first_indexes

Model = TypeVar("Model")


def fedavg(models: Iterable[Model], weights: Iterable[float] | None = None) -> Model:
    """The weighted average of some models, as a new object of the same kind.

    In a join, weigh each site's model by the number of rows that it trained on::

        self.model = fedavg([site.model for site in inputs], [site.rows for site in inputs])

    A model is an array, a tensor, a torch module, a Keras model, a Flax module or another of
    JAX's pytrees, or lists and dicts of those. An optimizer's state that a model holds is averaged
    with it, while random keys and seeds are the first model's. Sums are made in double precision
    and each dtype is kept; integers are rounded. A tensor that is the same in all models comes out
    bit for bit as it went in. The inputs are left unchanged. Models that come from a generator are
    added up one at a time, and only the first is kept.

    Raises ValueError, naming the input and the tensor, if the models differ in keys or shapes or
    hold NaN or infinity, and if a weight is negative or they sum to zero. In a join, an input
    that can be traced to a site is named by that site, and any other by its position.
    """
    for name, given in ("models", models), ("weights", weights):
        if isinstance(given, Mapping | set | frozenset):
            raise TypeError(
                f"fedavg takes {name} as a list, in the order of the inputs, and not as a "
                f"{type(given).__name__}."
            )
    given_weights = [] if weights is None else list(weights)
    try:
        shares = None if weights is None else _shares(given_weights)
    except BadModel as fault:
        at_hand = itertools.islice(models, len(given_weights))
        raise with_site_names(fault, dict(enumerate(at_hand)), given_weights) from None
    average: Model
    if isinstance(models, Iterator):
        average = _average_in_turn(models, shares)
    else:
        average = _average_at_hand(list(models), shares)
    return average


def _average_at_hand(models: list[Any], shares: list[float] | None) -> Any:
    _check_count(len(models), shares)
    with closing(Mean(shares or _shares([1] * len(models)))) as mean:
        if small := _average_small(models, mean):
            return small
        try:
            tree = Tree(models)
            return tree.rebuild(map(mean.of, tree.distinct_leaves()))
        except BadModel as fault:
            raise with_site_names(fault, dict(enumerate(models))) from None


def _average_small(models: list[Any], mean: Mean) -> Any:
    """For plain lists or dicts of small arrays, whose walk would cost more than their sums.

    None leaves any other models, tied arrays and every fault to the walk.
    """
    first = models[0]
    if set(map(type, models)) not in ({list}, {dict}) or len(set(map(len, models))) > 1:
        return None
    is_dict = type(first) is dict
    if is_dict and list(map(list, models)).count(list(first)) < len(models):
        return None
    arrays = list(itertools.chain.from_iterable(map(dict.values, models) if is_dict else models))
    width = len(first)
    if not are_plain_and_alike(arrays, width) or len(set(map(id, arrays[:width]))) < width:
        return None
    means = mean.of_small(arrays)
    return dict(zip(first, means, strict=True)) if means and is_dict else means


def _average_in_turn(models: Iterator[Any], shares: list[float] | None) -> Any:
    """Each model is walked beside the first, which gives the structure and alone is kept."""
    running = _RunningAverage()
    first = None
    count = 0
    for model in models:
        if count == 0:
            first = model
        if shares is None or count < len(shares):  # any more are only counted, for the error
            try:
                running.add(Tree([first, model], [0, count]), shares[count] if shares else 1, count)
            except BadModel as fault:
                # One object that is filled again and again is not any one site's.
                is_refilled = count > 0 and is_same_memory(first, model)
                at_hand = {} if is_refilled else {0: first, count: model}
                raise with_site_names(fault, at_hand) from None
        count += 1
    _check_count(count, shares)
    return running.finish(Tree([first]))


class _RunningAverage:
    """A running mean for each path, since only the end shows which leaves are always tied."""

    def __init__(self) -> None:
        self._means: dict[str, RunningMean] = {}
        # For each path and each model so far, the first path that had the same tensor.
        self._ties: dict[str, list[str]] = defaultdict(list)

    def add(self, tree: Tree, weight: float, position: int) -> None:
        """Add the last of the tree's models."""
        for leaf, tie in zip(tree.leaves, tree.ties, strict=True):
            array = leaf.array(-1)
            if leaf.path not in self._means:
                self._means[leaf.path] = RunningMean(array, leaf.path, leaf.bits)
            self._means[leaf.path].add(array, weight, position)
            self._ties[leaf.path].append(tree.leaves[tie].path)

    def finish(self, tree: Tree) -> Any:
        tree.ties = first_indexes(tuple(self._ties[leaf.path]) for leaf in tree.leaves)
        return tree.rebuild(self._means.pop(leaf.path).finish() for leaf in tree.distinct_leaves())


def _shares(weights: Iterable[float]) -> list[float]:
    """The weights, checked and scaled to a sum of at most one, so that no sum can overflow."""
    numbers = []
    for index, weight in enumerate(weights):
        if not hasattr(weight, "__float__"):
            raise BadModel("The weight of ", index, f" is a {type(weight).__name__}, not a number.")
        weight = float(weight)
        numbers.append(weight)
        if not 0 <= weight < math.inf:
            raise BadModel("The weight of ", index, f" is {weight}. Weights must be 0 or more.")
    total = math.fsum(numbers)
    if numbers and total == 0:
        raise ValueError("The weights sum to zero. At least one must be positive.")
    # Scaled by a power of two, which is exact: with thirds, the mean of 3, 4 and 5 would not be 4.
    _, exponent = math.frexp(total)
    return [math.ldexp(weight, -exponent) for weight in numbers]


def _check_count(models: int, weights: list[float] | None) -> None:
    if not models:
        raise ValueError("fedavg needs at least one model.")
    if weights is not None and len(weights) != models:
        raise ValueError(f"fedavg got {models} models but {len(weights)} weights.")
