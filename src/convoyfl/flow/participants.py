"""The aggregator and the sites, as the user describes them to a runtime."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from convoyfl.errors import FlowError


class Participant:
    """A name and its private attributes. `Collaborator` explains the arguments."""

    def __init__(
        self,
        name: str = "",
        private_attributes_callable: Callable[..., Mapping[str, Any]] | None = None,
        num_cpus: float = 0,
        num_gpus: float = 0.0,
        *,
        private_attributes: dict[str, Any] | None = None,
        **kwargs: object,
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
        """The same as `name`."""
        return self.name

    def load_private_attributes(self) -> dict[str, Any]:
        """The private attributes for one run. The runtime calls this where the steps will run.

        Without a callable that is `private_attributes` itself, so the steps' changes show in it.
        Raises `FlowError` unless the attributes are a mapping from names to values.
        """
        attributes: Mapping[str, Any]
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
        if attributes is self.private_attributes:
            return self.private_attributes
        return dict(attributes)


class Aggregator(Participant):
    """The participant that runs the `@aggregator` steps, for `LocalRuntime` or a `Federation`.

    You need one only to give it private attributes, such as records to test the model on::

        LocalRuntime(Aggregator(private_attributes={"held_out": records}), sites)

    They are on `self` during its steps, and are never sent to a site. It takes the arguments of
    `Collaborator`, but needs no name, and its `num_cpus` and `num_gpus` reserve nothing.
    """


class Collaborator(Participant):
    """A site, which runs the `@collaborator` steps, for `LocalRuntime` or a `Federation`::

        def load(path):
            return {"records": np.load(path)}

        Collaborator("north", load, path="/data/north.npy")
        Collaborator("south", private_attributes={"records": records})

    Its private attributes are on `self` during its steps, which may change or rebind them. They
    never travel: a step that hands one on under another name fails the run. In a deployment each
    site's operator gives them in `envoy.yaml`, and a `FederatedRuntime` takes only names.

    Args:
        name: What `foreach` lists, and what the site's steps see as `self.input`.
        private_attributes_callable: Returns the private attributes as a dict. It is called at the
            start of each run, in the process that runs the site's steps.
        num_cpus: What the site's actor reserves under `LocalRuntime(backend="ray")`.
        num_gpus: Likewise. Other runtimes reserve nothing.
        private_attributes: The dict itself. If both are given, the callable is used, with a
            warning.
        **kwargs: Passed to the callable.
    """
