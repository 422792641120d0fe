"""What a user meets in an editor or with `help()`: the public names and their docstrings."""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cached_property

import pytest

import convoyfl
import convoyfl.testing
from convoyfl import FLSpec, Policy
from convoyfl.client.federated import FederationStatus
from convoyfl.flow.options import rules_of
from convoyfl.protocol.rules import Rules
from convoyfl.testing.processes import EnvoyNode, Node
from convoyfl.testing.relay import Relay

EXPORTED = [
    getattr(package, name) for package in (convoyfl, convoyfl.testing) for name in package.__all__
]
# Users do not import these, but are handed them.
RETURNED = [FederationStatus, Node, EnvoyNode, Relay]
PUBLIC = EXPORTED + RETURNED


def name_of(value):
    return value.__name__


def written_docstring(value):
    """From the source, since a dataclass makes one up and a subclass inherits one."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    return ast.get_docstring(definition)


def public_methods(cls):
    """The methods and properties that our own classes give it."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_ours = owner.__module__.startswith("convoyfl.")
        is_method = inspect.isfunction(vars(owner)[name])
        is_property = isinstance(vars(owner)[name], property | cached_property)
        if is_ours and not name.startswith("_") and (is_method or is_property):
            yield name


@pytest.mark.parametrize("value", PUBLIC, ids=name_of)
def test_every_public_name_and_method_has_a_docstring(value):
    assert written_docstring(value)
    if inspect.isclass(value):
        assert [name for name in public_methods(value) if not getattr(value, name).__doc__] == []


@pytest.mark.parametrize(
    "value",
    [
        convoyfl.aggregator,
        convoyfl.collaborator,
        convoyfl.Collaborator,
        convoyfl.CutoffTimePolicy,
        convoyfl.Failure,
        convoyfl.FederatedRuntime,
        convoyfl.LocalRuntime,
        convoyfl.PercentagePolicy,
        convoyfl.testing.Federation,
        convoyfl.testing.rehearse,
        FLSpec,
        FLSpec.next,
        FLSpec.run,
        Policy,
    ],
    ids=name_of,
)
def test_a_docstring_names_every_argument(value):
    words = set(re.findall(r"\w+", value.__doc__))
    assert set(inspect.signature(value).parameters) - {"self"} <= words


def test_the_example_of_a_flow_runs():
    example = re.search(r"::\n\n((?: {4}.*\n|\n)+)", inspect.getdoc(FLSpec))[1]
    names = {"__name__": __name__} | {name: getattr(convoyfl, name) for name in convoyfl.__all__}
    exec(textwrap.dedent(example), names)
    assert names["flow"].total == 2


def test_type_checkers_and_python_see_the_same_public_names():
    tree = ast.parse(inspect.getsource(convoyfl))
    block = next(
        node
        for node in tree.body
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    )
    # Only `import name as name` makes a name public for a type checker.
    imported = {alias.asname: node.module for node in block.body for alias in node.names}
    assert imported == {name: getattr(convoyfl, name).__module__ for name in convoyfl.__all__}


def test_the_default_policy_is_the_nodes_default_rules():
    assert rules_of(Policy(), "flow") == Rules()


def test_every_number_of_a_policy_reaches_the_nodes():
    not_numbers = {"on_collaborator_error", "stragglers", "retry_on"}
    names = [field.name for field in dataclasses.fields(Policy) if field.name not in not_numbers]
    given = {name: number for number, name in enumerate(names, start=5)}
    rules = rules_of(Policy(**given), "flow")
    assert {name: getattr(rules, name) for name in names} == given
