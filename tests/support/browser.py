"""A real Chromium."""

import contextlib

from playwright.async_api import async_playwright

from tests.support.waiting import program

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.asynccontextmanager
async def chromium():
    executable = program("chromium")
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", *_OFFLINE]
        browser = await playwright.chromium.launch(executable_path=executable, args=flags)
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def page_in(browser, only_from, **options):
    """No script may fail, and nothing may be loaded from anywhere but `only_from`."""
    errors, urls = [], []
    async with await browser.new_page(**options) as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not errors and all(url.startswith(only_from) for url in urls), errors


@contextlib.asynccontextmanager
async def browser_page(only_from, **options):
    async with chromium() as browser, page_in(browser, only_from, **options) as page:
        yield page
