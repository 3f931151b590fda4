"""The dashboard in Chromium against real fleets, and its guards."""

import json
import tarfile
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.history.browser import CHROMIUM, chromium, opened, start_dashboard
from tests.fleet.people.lab import Lab

MARKUP = "<script>window.hacked=1</script><img src=x onerror=hacked=1>"
SECRET = "hush-4711"
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


@pytest.fixture
def browser():
    with chromium() as started:
        yield started


@pytest.mark.thorough
@needs_chromium
def test_follow_a_job_read_its_failure_retry_it_and_lose_the_leader(browser, fleet):
    fleet.start("a", "b", cpus=2)
    go, mended = fleet.folder / "go", fleet.folder / "mended"
    script = f"""echo "working on $0"; until [ -e {go} ]; do sleep 0.05; done
        [ "$0" = good ] || [ -e {mended} ] || {{ echo "cannot read $0" >&2; exit 3; }}; echo "$0" > out"""
    dashboard, url = start_dashboard(
        fleet, port := fleet.reserve_port(), env={"MESHD_DASHBOARD_TOKEN": "a b&c"}
    )
    with opened(browser, url) as page:
        main = page.locator("main")
        page.get_by_role("link", name="Jobs", exact=True).press("Enter")
        expect(main).to_contain_text("No jobs yet")
        assert "token" not in page.url
        job = fleet.submit(
            command=["sh", "-c", script, "{}"],
            inputs=["good", MARKUP],
            name=MARKUP,
            collect=["out"],
            attempts=1,
        )
        page.get_by_role("link", name=MARKUP).click()
        expect(page.get_by_role("log")).to_contain_text(f"working on {MARKUP}")
        expect(page.get_by_role("img", name="Running: 2")).to_be_visible()

        # A takeover alone can be too short to show.
        leader = fleet.leader()
        (successor,) = (each for each in fleet.daemons.values() if each is not leader)
        successor.freeze()
        leader.kill()
        expect(page.get_by_role("alert").first).to_contain_text("The fleet does not answer")
        successor.thaw()
        expect(page.locator(".outage")).to_have_count(0)
        go.touch()
        expect(page.locator(".failures")).to_contain_text(f"exit code 3: cannot read {MARKUP}")
        mended.touch()
        page.get_by_role("button", name="Retry 1 item").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"Job {job + 1}")
        expect(page.locator(".toolbar .badge")).to_have_text("done")
        with page.expect_download() as download:
            page.get_by_role("link", name="1 file").last.click()
        with tarfile.open(download.value.path()) as archive:
            assert archive.extractfile("out").read().decode() == f"{MARKUP}\n"
        assert page.evaluate("() => window.hacked") is None

        dashboard.terminate()
        expect(page.locator(".outage")).to_contain_text("The dashboard does not answer")
        start_dashboard(fleet, port, env={"MESHD_DASHBOARD_TOKEN": "a b&c"})
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)


@pytest.mark.thorough
@needs_chromium
def test_hold_cancel_and_why_a_job_waits_on_a_phone(browser, fleet):
    fleet.start("a")
    job = fleet.submit(command=["true"], needs={"gpus": 1})
    with opened(
        browser, start_dashboard(fleet)[1] + f"#/jobs/{job}", viewport={"width": 360, "height": 700}
    ) as page:
        expect(page.get_by_role("region", name="Each member's pick")).to_contain_text("cannot")
        page.get_by_role("button", name="Hold").click()
        expect(page.locator(".toolbar .badge")).to_have_text("held")
        page.get_by_role("button", name="Release").click()
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".toolbar .badge")).to_have_text("cancelled")
        fleet.run(command=["true"])
        for name, text in {
            "Fleet": "Members up",
            "Jobs": "cancelled",
            "Services": "No service",
            "Usage": "By day",
        }.items():
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.locator("main")).to_contain_text(text)
            assert page.evaluate("() => document.documentElement.scrollWidth") == 360
        page.evaluate("() => { location.hash = '#/jobs/99' }")
        expect(page.locator("main")).to_contain_text("there is no job 99")


@pytest.mark.thorough
@needs_chromium
def test_one_person_sees_nothing_private_of_anothers(sandbox):
    lab = Lab.embedded(sandbox)
    ann, bob = lab.add("ann"), lab.add("bob")
    failed = ann.run(
        command=["sh", "-c", f"echo {SECRET} > out; cat out; exit 1"],
        name=SECRET,
        collect=["out"],
        attempts=1,
    )
    service = ann.api("submit", command=["sh", "-c", f"sleep 600 # {SECRET}"], name=SECRET, replicas=1)["job"]
    wait_until(lambda: ann.api("status", job=service)["running"], "the replica")
    _, url = start_dashboard(sandbox, env=bob.env)
    # Only now, since Playwright takes the thread's event loop.
    with chromium() as browser, opened(browser, url) as page:
        pages = {
            "": f"ann, job {service}",
            "jobs": "private",
            f"jobs/{failed}": "Only ann and",
            "services": "No service",
            "usage": "ann",
        }
        for path, text in pages.items():
            page.goto(f"{url.partition('?')[0]}#/{path}")
            expect(page.locator("main")).to_contain_text(text)
            assert SECRET not in page.content()
    for path in ("fleet", "jobs", f"jobs/{failed}", "services", "usage"):
        status, body = ask(url, f"/api/{path}")
        assert (status, SECRET in body) == (200, False)
    for path in ("logs", "items", "failures", "why"):
        assert ask(url, f"/api/jobs/{failed}/{path}")[0] == 403
    assert ask(url, f"/api/jobs/{service}/cancel", "POST")[0] == 403
    assert SECRET in ask(start_dashboard(sandbox, env=ann.env)[1], f"/api/jobs/{failed}/logs")[1]


def ask(url, path, method="GET", **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=PATIENCE)
    connection.request(
        method, path, headers={"Authorization": f"Bearer {parts.query.removeprefix('token=')}"} | headers
    )
    with connection.getresponse() as response:
        ask.cookie = (response.getheader("Set-Cookie") or "").partition(";")[0]
        return response.status, response.read().decode(errors="replace")


def test_it_needs_its_token_its_own_host_and_its_own_origin(team):
    job = team.wait(team.submit(command=["sh", "-c", "echo kept > out"], collect=["out"]))["id"]
    process, url = start_dashboard(team)
    try:
        assert url.startswith("http://127.0.0.1:")
        assert ask(url, "/", Authorization="")[0] == 403
        assert ask(url, f"/?{urlsplit(url).query}", Authorization="")[0] == 200
        by_cookie = {"Authorization": "", "Cookie": ask.cookie}
        assert ask(url, "/", **by_cookie)[0] == 200
        assert (
            ask(url, "/api/jobs", **by_cookie)[0] == ask(url, "/api/jobs", Authorization="Bearer é")[0] == 401
        )
        assert ask(url, "/api/jobs", Host="localhost:9", Origin="http://localhost:9")[0] == 200
        for headers in (
            {"Host": "other.example"},
            {"Origin": "http://other.example"},
            {"Origin": "http://127.0.0.1:9"},
        ):
            assert ask(url, f"/api/jobs/{job}/retry", "POST", **headers)[0] == 403
        assert ask(url, "/api/jobs?skip=-1")[0] == 400
        assert ask(url, "/static/../server.py")[0] in (403, 404)
        file = json.loads(ask(url, f"/api/jobs/{job}/items")[1])["items"][0]["files"]
        assert "kept" in ask(url, file["link"], Authorization="")[1]
        assert ask(url, file["link"].replace("item=0", "item=1"), **by_cookie)[0] == 403
    finally:
        process.terminate()
    assert process.wait(PATIENCE) == 0
