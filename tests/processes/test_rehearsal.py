"""`rehearse` finds what a restart would change, and names it."""

import pytest
from flows import rehearsed as r

from convoyfl import Collaborator
from convoyfl.testing import rehearse


def run(at_site, at_aggregator=r.steady):
    rehearse(lambda: r.Rehearsed(at_site, at_aggregator), [Collaborator("north")])


def test_a_flow_that_survives_restarts_passes():
    run(r.steady)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([r.hidden_in_a_library], r"^Restarts change.*round 2 at north.*self\.out\['value'\]"),
        ([r.steady, r.hidden_in_a_library], r"round 2 at the aggregator.*self\.total"),
        ([r.only_logged], r"^Restarts change.*round 2 at north.*the metric calls"),
        ([r.unseeded], r"^Two undisturbed runs already differ.*round 1 at north.*self\.out"),
        ([r.unsavable], r"fails in round 2 at north.*self\._thread.*rebuilt\("),
    ],
    ids=["site", "aggregator", "metric", "unseeded", "unsavable"],
)
def test_the_first_round_node_and_attribute_are_named(functions, message):
    with pytest.raises(AssertionError, match=message):
        run(*functions)
