"""What the aggregator may hand on of its private attributes: nothing but lists of the run's sites.

Who receives the aggregator's state depends on the runtime, and each guards only what it hands over:

    runtime         the private attributes are   guarded
    --------------  ---------------------------  ---------------------------------------------------
    `LocalRuntime`  the user's own               each broadcast, which the sites receive
    a federation    the Director's operator's    each broadcast, and each checkpoint, which the user
                                                 receives

Flows often keep the sites' names in a private attribute, as in `self.sites = self.members`. Such a
list is no secret if it names all the sites, which `self.runtime.collaborators` tells everyone, or
if the flow fans out over it. Any other choice of sites may be one: think of a list of suspects.

Nothing here remembers an earlier step, so a restart cannot change what is refused.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from convoyfl.codec.guard import Guard
from convoyfl.codec.refusal import Refused
from convoyfl.flow.sides import AggregatorSide
from convoyfl.protocol.messages import TypeRule


class AggregatorGuard(Guard):
    """A guard for the state of `side`. `advice` is added to each of its refusals."""

    def __init__(
        self, side: AggregatorSide, rules: Iterable[TypeRule | None], main: str, advice: str = ""
    ) -> None:
        super().__init__(rules, main)
        self._side = side
        self._advice = advice

    def check(self, value: Any, in_object: bool) -> None:
        try:
            super().check(value, in_object)
        except Refused as refused:
            if not self._is_open_list_of_sites(value):
                refused.problem += self._advice
                raise
            self._check_type(value, in_object)

    def _check_type(self, value: Any, in_object: bool) -> None:
        """A copy is not private, so only the type rules can object to it."""
        try:
            super().check(value.copy(), in_object)
        except Refused as refused:
            raise Refused(value, refused.problem) from None

    def _is_open_list_of_sites(self, value: Any) -> bool:
        is_flat_array = type(value) is np.ndarray and value.ndim == 1
        if not (type(value) in (list, set) or is_flat_array):
            return False
        sites = set(self._side.flow.runtime.collaborators)
        if not all(isinstance(each, str) and each in sites for each in value):
            return False
        if len(set(value)) < len(value):  # such as the site of each row in a table
            return False
        return len(value) == len(sites) or self._is_fanned_out_over(value)

    def _is_fanned_out_over(self, value: object) -> bool:
        attributes = self._side.public()
        names = self._foreach_names
        if names is None:
            return any(each is value for each in attributes.values())
        attributes |= self._side.private
        return any(attributes.get(name) is value for name in names)

    @functools.cached_property
    def _foreach_names(self) -> set[str] | None:
        from convoyfl.flow import analysis  # few runs get here, and it would slow a worker's start

        return analysis.foreach_names(type(self._side.flow))
