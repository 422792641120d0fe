"""The dashboard and the report, in a real browser and against real processes."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest
from flows.scripted import Scripted
from flows.watched import MARKUP, Watched
from playwright.sync_api import expect, sync_playwright
from support import command, convoy, finish, start
from support.services import fetch, running, tool

expect.set_options(timeout=60_000)


@pytest.fixture
def browser():
    # For each test, since Playwright keeps an event loop running in this thread.
    chromium = tool("chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*flags, "--disable-gpu"])


@pytest.fixture
def dashboard(federation):
    with ExitStack() as stack:

        def serve(identity=federation.identity):
            line = command("ui", "--identity", identity, "--json")
            process = stack.enter_context(running(line, stdout=subprocess.PIPE))
            return json.loads(process.stdout.readline())["url"], process

        yield serve


def row(page, site):
    return page.get_by_role("img", name=f"The rounds of {site}")


def test_the_page_follows_a_live_run_with_a_failing_site_and_stops_and_resumes_it(
    federation, dashboard, browser, tmp_path
):
    url, _ = dashboard()
    page = browser.new_page()
    asked = []
    errors = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    expect(page.locator("#sites tr", has=page.locator("[title=b]"))).to_contain_text(
        re.compile(r"waiting\s+[\d.]+ s ago\s+\d+%\s+\d+%\s+\d+\.\d+")
    )
    run = start(federation, Watched(tmp_path))
    page.locator("#runs").get_by_role("link", name=run.id).click()

    expect(row(page, "b").locator(".missed")).to_have_count(1)
    expect(row(page, "c").locator(".retry")).to_have_count(1)
    expect(row(page, "a").locator(".pending")).to_have_count(1)
    expect(page.locator("#waits")).to_contain_text("waiting for a (running step train)")
    failure = page.locator("#failures details", has_text="ValueError")
    expect(failure.locator("summary")).to_contain_text(re.compile(r"b\s+round 2"))
    failure.locator("summary").click()

    (tmp_path / "2").touch()
    expect(page.locator("#head")).to_contain_text("2 rounds joined")
    expect(failure.locator("pre")).to_be_visible()  # the refreshes have left it open
    expect(failure.locator("pre")).to_contain_text('raise ValueError(\'<img id="planted"')
    expect(page.locator("figure", has_text="loss").locator(".legend")).to_contain_text(
        re.compile(r"a 0.5\s+b 2\s+c 1.5")
    )
    expect(page.locator("#output")).to_contain_text(MARKUP)
    expect(page.locator("figcaption").last).to_have_text(MARKUP)
    assert page.locator("#planted").count() == 0

    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#head .badge")).to_have_text("stopped")
    assert run.status == "stopped"
    (tmp_path / "3").touch()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#head .badge")).to_have_text("completed")
    expect(page.get_by_role("button")).to_have_count(0)
    assert run.round == 3 and errors == []
    assert asked and all(each.startswith(url) for each in asked)


def test_the_page_says_when_the_director_or_the_dashboard_is_away(federation, dashboard, browser):
    url, process = dashboard()
    page = browser.new_page()
    late = browser.new_page()
    page.goto(url)
    page.get_by_label("Find a site").fill("half typed")
    federation.director.kill()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#sites [title=a]")).to_be_visible()
    assert late.goto(url).status == 503
    expect(late.locator("main")).to_contain_text("cannot be reached")

    federation.director.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(late.locator("#sites [title=a]")).to_be_visible()
    expect(page.get_by_label("Find a site")).to_have_value("half typed")
    process.terminate()
    assert process.wait(60) == 0
    expect(page.get_by_role("alert")).to_contain_text("Is `convoy ui` still running?")


def test_only_the_token_on_localhost_gets_in(federation, dashboard, tmp_path):
    url, _ = dashboard()
    run = start(federation, Scripted(tmp_path, {"a:1": "hold"}))
    origin, token = url.rstrip("/").rsplit("/", 1)
    assert fetch(url)[0] == fetch(url, headers={"Host": "localhost:1"})[0] == 200
    for method, path in ("GET", run.id), ("POST", f"{run.id}?do=stop"), ("GET", "live.js"):
        for wrong in ("", "/", f"/{token[:-1]}", f"/{token}x", "/%C3%A9"):
            status, text = fetch(f"{origin}{wrong}/{path}", method)
            assert status == 403 and token not in text
        for host in ("elsewhere.example", "localhost.example", ""):
            assert fetch(url + path, method, headers={"Host": host})[0] == 403
    assert fetch(f"{url}{run.id}?do=stop")[0] == 200  # a link is never an action
    assert run.status in ("queued", "running")


def test_the_dashboard_has_only_its_users_rights(federation, dashboard, tmp_path):
    run = start(federation, Scripted(tmp_path, {"a:1": "hold"}))
    url, _ = dashboard(federation.add_user("onlooker"))
    assert run.id not in fetch(url)[1]
    for status, text in fetch(url + run.id), fetch(f"{url}{run.id}?do=stop", "POST"):
        assert status == 403 and "belongs to another user" in text
    status, text = fetch(f"{url}%3Cb%3E")
    assert status == 404 and "There is no run &#39;&lt;b&gt;&#39;" in text
    assert run.status in ("queued", "running")


def test_a_report_is_one_file_that_reads_without_scripts(federation, browser, tmp_path):
    (tmp_path / "2").touch()
    (tmp_path / "3").touch()
    run = finish(federation, Watched(tmp_path))
    out = tmp_path / "report.html"
    convoy("report", run.id, "--out", out, "--identity", federation.identity)
    assert not re.search(r'<script|<form|(href|src)="(?!data:)', out.read_text())
    page = browser.new_page(java_script_enabled=False, viewport={"width": 380, "height": 800})
    page.goto(out.as_uri())
    expect(page.locator("#head")).to_contain_text("3 rounds joined")
    expect(page.locator("#failures pre", has_text="ValueError")).to_be_visible()
    expect(page.locator("#output")).to_contain_text(MARKUP)
    assert page.locator("figure", has_text="loss").locator("polyline").count() == 3
    assert page.locator("#by-round tr").count() == page.locator("#by-site tr").count() == 1 + 3
    assert page.locator("#planted").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_report_of_an_unknown_run_writes_nothing(federation, tmp_path):
    out = tmp_path / "report.html"
    seen = convoy("report", "nope", "--out", out, "--identity", federation.identity, status=1)
    assert "There is no run 'nope'" in seen and not out.exists()
