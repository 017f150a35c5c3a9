"""Headless Chromium, which talks to nothing but the pages that a test opens."""

import contextlib
import shutil

import pytest

KEY = "open-sesame"
PHONE = {"width": 340, "height": 640}

_QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_FRUGAL = ("--process-per-site", "--disable-site-isolation-trials", "--in-process-gpu")
"""Otherwise each page that is opened starts a process."""


@contextlib.contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium or google-chrome on the PATH")
    api.expect.set_options(timeout=60_000)
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET + _FRUGAL) as browser,
    ):
        yield browser
