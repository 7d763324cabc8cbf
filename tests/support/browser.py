"""The system's Chromium under Playwright, kept from every address but loopback."""

import contextlib
import shutil
from urllib.parse import urlsplit

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
_QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def page(width=1500, height=950):
    """Its `refused` lists what it tried to load from elsewhere."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        tab = browser.new_page(viewport={"width": width, "height": height})
        tab.set_default_timeout(90_000)
        tab.refused = []

        def refuse(route):
            tab.refused.append(route.request.url)
            route.abort()

        tab.route(lambda url: url.startswith("http") and urlsplit(url).hostname != "127.0.0.1", refuse)
        yield tab
        browser.close()
