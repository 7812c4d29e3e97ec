"""Which requests are taken to continue one another."""

import pytest
from msgspec.structs import replace
from multidict import CIMultiDict

from policies.api import Tenant
from policies.kv_cache import sessions
from policies.kv_cache.pauses import Pauses
from tests.support.virtual_fleet import VirtualFleet, prompt_of, request

SYSTEM = prompt_of(4000, "system")


def turn(fleet, *parts, is_running=False, headers=(), **fields):
    """Sends a turn whose history has these parts of 2,000 tokens, and returns its session."""
    key = SYSTEM + b"".join(prompt_of(2000, part) for part in parts)
    prompt = replace(request(key).prompt, system_bytes=len(SYSTEM))
    ticket = fleet.submit(key, prompt=prompt, headers=CIMultiDict(headers), **fields)
    if not is_running:
        ticket.decision.finish()
    fleet.advance(3)
    return ticket.request.session


def test_turns_are_joined_by_their_prefix_and_not_by_the_system_prompt():
    fleet = VirtualFleet()
    first, other, second = turn(fleet, 1), turn(fleet, 9), turn(fleet, 1, 2)
    assert (second.id, second.turn, second.pause_s) == (first.id, 2, 6)
    assert 5500 < second.kept_tokens <= 6000
    assert other.id != first.id and (other.turn, other.kept_tokens) == (1, 0)


def test_a_fork_and_an_edited_end_do_not_break_a_session():
    fleet, history = VirtualFleet(), range(20)
    first = turn(fleet, *history)
    running = turn(fleet, *history, "a", is_running=True)
    fork = turn(fleet, *history, "a", "b")
    assert running.id == first.id != fork.id and fork.kept_tokens
    later = turn(fleet, *history, "a", "b", "c", "d")
    assert turn(fleet, *history, "a", "b", "c", "edited")[:2] == (fork.id, later.turn + 1)


def test_a_subagent_or_a_compaction_under_one_name_has_a_context_of_its_own():
    fleet, name = VirtualFleet(), {"X-Session-Id": "work"}
    turns = [turn(fleet, *parts, headers=name) for parts in ([1], ["sub"], [1, 2], ["summary"])]
    assert len({each.id for each in turns}) == 1 and [each.turn for each in turns] == [1, 2, 3, 4]
    assert [bool(each.kept_tokens) for each in turns] == [False, False, True, False]


@pytest.mark.parametrize(
    "naming",
    [
        {"headers": {"x-claude-code-session-id": "s"}},
        {"headers": {"session-id": "s"}},
        {"headers": {"x-smg-routing-key": "s"}},
        {"headers": {"x-conversation": "s", "x-session-id": "other"}},
        {"fields": {"prompt_cache_key": "s"}},
    ],
)
def test_the_names_that_clients_send_are_read_and_survive_a_reload(naming):
    fleet = VirtualFleet(sessions={"header": "x-conversation"})
    turn(fleet, 1, **naming)
    fleet.configure(sessions={"header": "x-conversation"}, routing={"policy": "round_robin"})
    assert turn(fleet, 2, **naming)[:3] == (sessions.hashed_name("s", None), 2, True)


def test_a_named_subagent_is_a_session_of_its_own():
    fleet, name = VirtualFleet(), {"x-claude-code-session-id": "s"}
    main = turn(fleet, 1, headers=name)
    assert turn(fleet, 2, headers=name | {"x-claude-code-agent-id": "a"}).id != main.id


def test_neither_a_name_nor_a_prefix_reaches_another_tenants_session():
    fleet, name = VirtualFleet(), {"x-session-id": "s"}
    own = turn(fleet, 1, headers=name, tenant=Tenant("one"))
    other = turn(fleet, 1, 2, headers=name, tenant=Tenant("two"))
    assert other.id != own.id and (other.turn, other.kept_tokens) == (1, 0)


def test_a_flood_of_new_names_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_SESSIONS", 20)
    fleet = VirtualFleet()
    for number in range(100):
        turn(fleet, number, headers={"x-session-id": str(number)})
    tables = vars(fleet.scheduler.estimates.sessions).values()
    assert max(len(each) for each in tables if hasattr(each, "keys")) <= 3 * 20


@pytest.mark.parametrize(
    ("pauses_s", "refill_s", "least_s", "most_s"),
    [
        ([5, 5, 8, 8, 12, 200], 20, 12, 16),
        ([5, 5, 8, 8, 12, 200], 1, 0, 0),
        ([60, 120, 300, None], 20, 0, 0),
        ([2, *[None] * 40], 20, 0, 0),
    ],
    ids=["agents", "cheap to compute again", "people", "one-off requests"],
)
def test_a_session_is_kept_only_while_that_pays(pauses_s, refill_s, least_s, most_s):
    returns = Pauses()
    for pause_s in pauses_s * 8:
        returns.note_end()
        if pause_s:
            returns.note_return(pause_s)
    assert least_s <= returns.keep_s(refill_s) <= most_s
