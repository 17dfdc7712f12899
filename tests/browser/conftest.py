"""A real browser, in which any request, script error or breach of the page's policy fails.

It is Chromium, or the Firefox whose path is in FIREFOX.
"""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from report_support import write_report


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="session")
def browser(downloads):
    if firefox := os.environ.get("FIREFOX"):
        with sync_playwright() as playwright:  # this channel drives a stock build, through BiDi
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=firefox, downloads_path=downloads
            )
        return
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not path:
        pytest.fail("These tests need Chromium. Install it, or set CHROMIUM to its path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def show(browser, downloads):
    """Opens the report of some paths."""
    context = browser.new_context(offline=True, viewport={"width": 1300, "height": 1600})
    page, files, requests, errors = context.new_page(), [], [], []
    context.route(lambda url: url not in files, lambda route: route.abort())
    context.on("request", lambda request: requests.append(request.url))
    page.on("download", lambda download: download.save_as(downloads / download.suggested_filename))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda said: said.type == "error" and errors.append(said.text))

    def show(*paths, **options):
        files.append(write_report(*paths, **options).as_uri())
        page.goto(files[-1])
        return page

    yield show
    context.close()
    assert [url for url in requests if not url.startswith(("data:", "blob:", *files))] == []
    assert errors == []
