"""A dashboard, and Chromium to look at it."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.fleet.harness import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# It may look up no name, and so reaches nothing but the dashboard.
_OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def start_dashboard(sandbox, port=0, **options):
    process = sandbox.start_cli("dashboard", "--listen", f"127.0.0.1:{port}", **options)
    url = process.stdout.readline().decode().strip()
    assert url, process.stderr.read()
    return process, url


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)


@contextmanager
def opened(browser, url, **options):
    """A page that has to raise no error, and to load nothing from elsewhere."""
    page, faults = browser.new_context(**options).new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", faults.append)
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and faults.append(message.text)
    )
    page.on(
        "request", lambda each: urlsplit(each.url).netloc != urlsplit(url).netloc and faults.append(each.url)
    )
    try:
        page.goto(url)
        yield page
    finally:
        page.context.close()
        assert faults == []
