import asyncio
import inspect
import os
import shutil

import pytest


async def eventually(condition, limit_s=20):
    """The limit only ends a hang; no test depends on how soon the condition holds."""
    async with asyncio.timeout(limit_s):
        while True:
            result = condition()
            if await result if inspect.isawaitable(result) else result:
                return
            await asyncio.sleep(0.005)


def program(name):
    """Its path. A missing program skips the test, except in CI, which must install it."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.getenv("CI") else pytest.skip)(f"{name} is not on PATH")
    return None
