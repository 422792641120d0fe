"""What the pages make of a history, at sizes and with values that are hard to get for real."""

import math
import re

import pytest

from convoyfl.errors import Failure
from convoyfl.protocol import events
from convoyfl.protocol.reports import EnvoyInfo, FederationInfo, RunInfo
from convoyfl.ui import pages
from convoyfl.ui.charts import chart
from convoyfl.ui.history import History, Split


def joined(round_, times, absent=None, time=0):
    reported = {site: events.Timing(*each) for site, each in times.items()}
    return events.RoundJoined(events.Attendance(reported, absent or {}), round=round_, time=time)


def logged(round_, site, name, value):
    return events.MetricsLogged(events.Logged([("train", name, value)]), round=round_, site=site)


def made_up_run(sites, rounds, slow=None, absent=(), loss=lambda round_: 1 / round_):
    """Each round lasts 10 s. `slow` computes for 7 s and the others for 1 s, and all send for 2."""
    history = History(len(sites))
    for number in range(1, rounds + 1):
        gone = {site: "lost" for site in sites if (site, number) in absent}
        times = {site: (9, 7) if site == slow else (3, 1) for site in sites if site not in gone}
        history.add(events.RoundOpened(round=number, time=10 * number))
        for site in times:
            history.add(logged(number, site, "loss", loss(number)))
        history.add(joined(number, times, gone, time=10 * number + 10))
    return RunInfo("r", "Flow", "user", "completed", 1, rounds, sites, 0), history


def section(page, name):
    return re.search(rf'<section id="{name}".*?</section>', page, re.DOTALL)[0]


def rows(page):
    return re.findall(r'aria-label="The rounds of (.*?)"', page)


def test_each_round_is_split_into_compute_transfer_and_waiting_and_the_slow_site_leads():
    info, history = made_up_run(["a", "b", "c"], 4, slow="b", absent={("a", 1)})
    assert history.sites["a"].times.mean() == Split(1, 2, 7)
    assert history.sites["b"].times.mean() == Split(7, 2, 1)
    assert history.rounds.mean(range(1, 2)) == Split(4, 2, 4)
    assert history.rounds.mean(range(2, 3)) == Split(3, 2, 5)
    by_site = re.sub(r"<.*?>|\s+", " ", section(pages.report(info, history), "by-site"))
    assert re.search(r"Came last +b +7.0 s +2.0 s +1.0 s +4 ", by_site)


def test_the_time_that_a_run_stood_stopped_is_not_called_waiting():
    history = History(1)
    history.add(events.RoundOpened(round=1, time=0))
    history.add(events.RunStopped(round=1, time=4))
    history.add(events.Resumed(round=1, time=900))
    history.add(events.Started(round=1, time=901))
    history.add(joined(1, {"a": (3, 1)}, time=902))
    assert history.sites["a"].times.mean() == Split(1, 2, 0)


@pytest.mark.parametrize("claimed", [math.nan, math.inf, -5, 1e9])
def test_a_sites_claim_of_its_compute_time_stays_within_the_round(claimed):
    history = History(1)
    history.add(joined(1, {"a": (3, claimed)}))
    split = history.sites["a"].times.mean()
    assert 0 <= split.compute <= split.total == 3


def test_a_thousand_sites_make_a_small_page_that_starts_with_the_troubled_ones():
    sites = [f"site-{number}" for number in range(1000)]
    info, history = made_up_run(sites, 40, slow="site-700", absent={("site-900", 3)})
    page = pages.run(info, history, {})
    assert rows(page)[:2] == ["site-900", "site-700"] and len(page) < 500_000
    assert page.count("<polyline") == 1
    assert rows(pages.run(info, history, {"find": "E-123"})) == ["site-123"]
    paged = [rows(pages.run(info, history, {"sites": number})) for number in ("2", "999")]
    assert len({*rows(page), *paged[0], *paged[1]}) == 75

    envoys = [
        EnvoyInfo(s, "offline" if s == "site-800" else "waiting", 1, "", None, None) for s in sites
    ]
    overview = pages.overview(FederationInfo("waiting", envoys), [info] * 1000, {})
    assert re.search(r'title="(site-\d+)"', overview)[1] == "site-800" and len(overview) < 50_000


def test_ten_thousand_rounds_make_a_small_page_that_hides_no_absence_and_no_spike():
    info, history = made_up_run(
        ["a", "b"], 10_000, absent={("b", 7777)}, loss=lambda round_: 50 if round_ == 4321 else 1
    )
    page = pages.run(info, history, {})
    assert len(page) < 150_000 and page.count("Absent from 1 round (lost)") == 1
    assert ">50</text>" in section(page, "metrics")
    for _ in range(2):  # each click on the column's heading narrows the range
        first, last = re.search(r"Round (\d+).(\d+):[^<]*Absent", page).groups()
        assert f'href="?first={first}&amp;last={last}"' in page
        page = pages.run(info, history, {"first": first, "last": last})
    assert "Round 7777: Absent" in page


@pytest.mark.parametrize(
    "values",
    [[0], [5, 5], [1e-320, 0], [1e-320], [-1e199, 1e199], [1, 1 + 1e-15], [math.nan, 1, -math.inf]],
)
def test_any_numbers_stay_inside_their_chart(values):
    info, history = made_up_run(["a"], len(values), loss=lambda round_: values[round_ - 1])
    drawn = chart(history.curves["loss"], ["a"])
    line = drawn.series[0].line
    assert line and all(0 <= x <= 100 and 0 <= y <= 100 for x, y in line)
    assert 1 < len(drawn.y_ticks) == len({label for _, label in drawn.y_ticks}) <= 7
    assert ("2 values not drawn" in pages.report(info, history)) == math.isnan(values[0])


@pytest.mark.parametrize("given", ["0", "-1", "x", "9" * 5000, "99", "\N{SUPERSCRIPT TWO}"])
def test_nonsense_in_the_address_still_gives_a_page(given):
    info, history = made_up_run(["a"], 3, loss=lambda _: math.nan)
    for key in ("first", "last", "sites", "failures", "charts", "slow"):
        assert "3 rounds joined" in pages.run(info, history, {key: given})


def test_a_failure_that_repeats_is_listed_once_with_its_rounds():
    info, history = made_up_run(["a"], 3)
    for number in (1, 2, 3):
        failure = Failure("a", "crash", "s", number, "Died.")
        history.add(events.FailureNoted(round=number, failure=failure))
    failures = section(pages.report(info, history), "failures")
    assert failures.count("<details") == 1 and "rounds 1, 2, 3" in failures


def test_a_retry_is_marked_by_what_it_is_and_not_by_its_wording():
    _, history = made_up_run(["a"], 2)
    first, second = (Failure("a", "crash", "s", number, "Died.") for number in (1, 2))
    history.add(events.FailureNoted(round=1, text="once more", failure=first, is_retried=True))
    history.add(events.FailureNoted(round=2, text="trying again", failure=second))
    assert history.sites["a"].retries == {1: 1}


def test_no_text_from_another_node_becomes_markup_or_reorders_the_page():
    bad = "\"'><planted>\N{RIGHT-TO-LEFT OVERRIDE}\ud800"
    failure = Failure(bad, "exception", bad, 1, bad)
    history = History(1)
    for event in (
        events.Submitted(round=0, text=bad),
        events.Printed(round=1, text=bad, site=bad),
        events.Notice(round=1, text=bad, site=bad),
        events.FailureNoted(round=1, text=bad, site=bad, failure=failure),
        logged(1, bad, bad, 1),
        joined(1, {bad: (1, 1)}, {"b": bad}),
    ):
        history.add(event)
    info = RunInfo("r", bad, bad, "failed", 1, 1, [bad, "b"], 0, failure, 2, [], {"b": bad})
    federation = FederationInfo("waiting", [EnvoyInfo(bad, "waiting", 1, bad, None, None)])
    for page in (
        pages.run(info, history, {"first": "1", "other": bad[:-1]}),
        pages.report(info, history),
        pages.overview(federation, [info], {"find": bad}),
        pages.problem(bad, keeps_trying=True),
    ):
        assert "&#34;&#39;&gt;&lt;planted&gt;\\u202e\\ud800" in page
        assert not re.search("<planted|[\u202e\ud800]", page)
