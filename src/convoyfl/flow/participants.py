"""The aggregator and the sites, as the user describes them to a runtime."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from convoyfl.errors import FlowError


class Participant:
    """A name and its private attributes: a dict, or a callable that returns one for `kwargs`."""

    def __init__(
        self,
        name: str = "",
        private_attributes_callable: Callable[..., dict[str, Any]] | None = None,
        num_cpus: float = 0,
        num_gpus: float = 0.0,
        *,
        private_attributes: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if private_attributes_callable is not None and not callable(private_attributes_callable):
            raise TypeError(
                "private_attributes_callable must be a function. Give a dict as "
                "private_attributes=."
            )
        self.name = name
        self.private_attributes_callable = private_attributes_callable
        self.private_attributes = {} if private_attributes is None else private_attributes
        self.num_cpus = num_cpus
        self.num_gpus = num_gpus
        self.kwargs = kwargs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def get_name(self) -> str:
        return self.name

    def load_private_attributes(self) -> dict[str, Any]:
        """The private attributes for one run. Steps' changes show in the dict that is returned."""
        if self.private_attributes_callable is None:
            attributes = self.private_attributes
        else:
            if self.private_attributes:
                warnings.warn(
                    f"{self.name} has both private_attributes and a callable; using the callable.",
                    stacklevel=2,
                )
            attributes = self.private_attributes_callable(**self.kwargs)
        if not isinstance(attributes, Mapping) or not all(type(k) is str for k in attributes):
            raise FlowError(
                f"The private attributes of {self.name or 'the aggregator'} must be a dict from "
                f"names to values, not a {type(attributes).__name__}."
            )
        return attributes if attributes is self.private_attributes else dict(attributes)


class Aggregator(Participant):
    """Runs the `@aggregator` steps."""


class Collaborator(Participant):
    """A site. Runs the `@collaborator` steps."""
