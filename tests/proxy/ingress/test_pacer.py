import asyncio
from itertools import groupby

from proxy.ingress.throttles import Pacer


async def test_a_burst_goes_in_order_and_other_work_runs_in_between():
    pacer, events = Pacer(), []

    async def request(number):
        await pacer.wait_for_turn()
        events.append(number)

    burst = [asyncio.create_task(request(number)) for number in range(500)]
    await asyncio.sleep(0)
    for left in burst[200:300]:
        left.cancel()
    while not burst[-1].done():
        events.append("token")
        await asyncio.sleep(0)
    assert [each for each in events if each != "token"] == [*range(200), *range(300, 500)]
    assert max(len(list(run)) for _, run in groupby(events, type)) <= 32
