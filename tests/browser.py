"""Headless Chromium, with a record of each page's console errors and network requests."""

import os
import shutil
from dataclasses import dataclass, field

import pytest

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@dataclass
class Tab:
    page: object
    errors: list = field(default_factory=list)
    requests: list = field(default_factory=list)


@pytest.fixture
def tab():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        tab_state = Tab(browser.new_page(viewport={"width": 1040, "height": 760}))
        tab_state.page.on("console", lambda message: tab_state.errors.append(message.text))
        tab_state.page.on("pageerror", lambda error: tab_state.errors.append(str(error)))
        tab_state.page.on("request", lambda request: tab_state.requests.append(request.url))
        yield tab_state
        browser.close()
