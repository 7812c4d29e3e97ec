"""A real Chromium."""

import contextlib

from playwright.async_api import async_playwright

from tests.support.waiting import program

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.asynccontextmanager
async def browser_page(only_from, **options):
    """No script may fail, and nothing may be loaded from anywhere but `only_from`."""
    executable, errors, urls = program("chromium"), [], []
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", *_OFFLINE]
        browser = await playwright.chromium.launch(executable_path=executable, args=flags)
        page = await browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        await browser.close()
    assert not errors and all(url.startswith(only_from) for url in urls)
