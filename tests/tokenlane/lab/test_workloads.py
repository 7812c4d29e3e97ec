import gzip
import json

import pytest

from tests.support.commands import run
from tokenlane.lab.jobs import LabError
from tokenlane.lab.synthetic import BATCHES, SYNTHETIC
from tokenlane.lab.workload import Workload

ROWS = [
    {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 0, "input_length": 700, "output_length": 6, "hash_ids": [0, 2]},
    {"timestamp": 3000, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 3]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in ROWS)
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,374,44
2023-11-16 18:15:47.0000000,396,109
2023-11-16 18:15:48.5000000,879,55
"""


def jobs_of(tmp_path, content, name="trace.txt", **options):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}{name}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Workload(str(path), **options).jobs()


def test_mooncake_rows_share_text_as_far_as_their_hashes_do(tmp_path):
    first, second, third = sorted(jobs_of(tmp_path, MOONCAKE), key=lambda job: job.prompt_tokens)
    assert [len(job.text()) for job in (first, second, third)] == [2400, 2800, 4400]
    assert third.text().startswith(first.text())
    assert (
        first.text()[:2048] == second.text()[:2048] and first.text()[:2080] != second.text()[:2080]
    )
    assert first.text()[:32] != first.text(salt=1)[:32]
    assert 0 < first.at_s != second.at_s < third.at_s == 3


def test_azure_rows_keep_their_pace_or_take_the_one_asked_for(tmp_path):
    jobs = jobs_of(tmp_path, AZURE)
    found = [(job.at_s, job.prompt_tokens, job.output_tokens) for job in jobs]
    assert found == [(0, 374, 44), (0.5, 396, 109), (2, 879, 55)]
    assert len({job.text()[:32] for job in jobs}) == 3
    assert [job.at_s for job in jobs_of(tmp_path, AZURE, rate=3)] == [0, 0.25, 1]
    [small] = jobs_of(tmp_path, AZURE, num_requests=1, scale=0.5)
    assert (small.prompt_tokens, small.output_tokens) == (187, 22)


def unsorted(text):
    lines = text.splitlines(keepends=True)
    return "".join(lines[::-1] if text.startswith("{") else [lines[0], *lines[:0:-1]])


def columns_reversed(text):
    if text.startswith("{"):
        return "\n".join(json.dumps(dict(reversed(row.items()))) for row in ROWS)
    return "\n".join(";".join(line.split(",")[::-1]) for line in text.splitlines())


@pytest.mark.parametrize("clean", [MOONCAKE, AZURE], ids=["mooncake", "azure"])
@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        unsorted,
        columns_reversed,
        str.upper,
        str.lower,
    ],
    ids=["gzip", "bom", "crlf", "blank lines", "unsorted", "columns", "upper", "lower"],
)
def test_a_trace_as_people_save_it_gives_the_same_jobs(tmp_path, clean, as_saved):
    content = as_saved(clean)
    name = "trace.gz" if isinstance(content, bytes) else "trace.txt"
    assert jobs_of(tmp_path, content, name) == jobs_of(tmp_path, clean)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("TIMESTAMP,", "sep=,\nTIMESTAMP,"),
        ("TIMESTAMP,", "[Draft] Requests; by TIMESTAMP,,\n,,\nTIMESTAMP,"),
        *[("2023-11-16", day) for day in ("2023/11/16", "16 Nov 2023", "16-Nov-23", "16.11.2023")],
        ("2023-11-16 18", "11/16/2023 6"),
        ("2023-11-16", "11/16/23"),
        *[("1396", count) for count in ('"1,396"', "1.396", "1\xa0396", "1'396", "1396.00")],
        ("2000", "2.000"),
    ],
)
def test_a_trace_that_went_through_a_spreadsheet_gives_the_same_jobs(tmp_path, old, new):
    clean = AZURE.replace("396", "1396").replace("879", "2000")
    assert jobs_of(tmp_path, clean.replace(old, new)) == jobs_of(tmp_path, clean)


def test_a_twelve_hour_clock_is_read_across_midnight_and_noon(tmp_path):
    times = ["Nov 16 2023 11:59:59 PM", "Nov 17 2023 12:00:01.5 AM", "Nov 17 2023 12:00 PM"]
    content = "\n".join([AZURE.splitlines()[0], *(f"{each},1,1" for each in times)])
    assert [job.at_s for job in jobs_of(tmp_path, content)] == [0, 2.5, 43_201]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (AZURE.splitlines()[0], "holds no requests"),
        (AZURE.encode("utf-16"), "not UTF-8"),
        (AZURE.replace("ContextTokens", "Prompt"), "line 1 is .* column ContextTokens once"),
        (AZURE.replace("396", "many"), "line 3: ContextTokens must be a number of tokens, not 'ma"),
        (AZURE.replace("396", "1,396"), "line 3 has more values"),
        (AZURE.replace("2023-11-16", "11/12/2023"), "line 2: TIMESTAMP must be a time such as"),
        (AZURE.replace("2023-11-16", "16/11/23"), "line 2: .* either number may be the day"),
        (AZURE.replace("2023-11-16 18:", ""), "line 2: TIMESTAMP must be a time such as"),
        (AZURE.replace("\n", ".000\n").replace("s.000", "s"), "line 2: .* decimals or thousands"),
        (MOONCAKE[:-10], "line 3 is not one JSON object"),
        (MOONCAKE.replace("700", "-7"), "line 2: input_length must be a number of tokens"),
        (MOONCAKE.replace("output_length", "out"), "line 1 has no output_length"),
        (json.dumps(ROWS), "line 1 is not a JSON object"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(LabError, match=message):
        jobs_of(tmp_path, content)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_built_in_workload_follows_its_seed_and_rate(name):
    jobs = Workload(name, 9000, rate=5).jobs()
    assert (
        jobs == Workload(name, 9000, rate=5).jobs() != Workload(name, 9000, rate=5, seed=1).jobs()
    )
    span_s = 0 if name in BATCHES else 1800
    assert len(jobs) == 9000 and max(job.at_s for job in jobs) == pytest.approx(span_s, rel=0.2)


BAILIAN = [
    {
        "chat_id": n,
        "timestamp": 2.5 * n,
        "input_length": 64,
        "output_length": 9,
        "hash_ids": [0, 1, 2, 9 + n],
    }
    for n in range(3)
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Bailian", "\n".join(map(json.dumps, BAILIAN))),
        (
            "BurstGPT",
            "Timestamp,Model,Request tokens,Response tokens\n5,a,64,9\n7.5,a,64,9\n10,a,64,9",
        ),
        ("Vidur", "arrived_at;num_prefill_tokens;num_decode_tokens\n0;64;9\n2,5;64;9\n5;64;9"),
        ("Splitwise", "arrival_timestamp,prompt_size,token_size\n0,64,9\n2.5,64,9\n5e0,64,9"),
        (
            "Azure",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n1700000000,64,9\n1700000002.5,64,9\n1700000005,64,9",
        ),
    ],
)
def test_each_format_is_read_in_its_own_units_and_named(tmp_path, name, content):
    jobs = jobs_of(tmp_path, content)
    assert [(j.at_s, j.prompt_tokens, j.output_tokens) for j in jobs] == [
        (s, 64, 9) for s in (0, 2.5, 5)
    ]
    assert (jobs[0].pieces[:3] == jobs[1].pieces[:3]) == (name == "Bailian")
    printed = run("simulate", "--workload", next(tmp_path.iterdir())).output
    assert f"is in {name}'s format, with 3 requests over 5.0 s, 0.6 a second." in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS[0] | {"hash_ids": [*range(38)]}), "line 1 has 38 hash_ids for 600 tokens"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45246.76,1,1", "spreadsheet's count of days"),
        (
            "arrived_at,num_prefill_tokens,num_decode_tokens\n1700000000000,1,1",
            "may be milliseconds",
        ),
        ("when,in,out\n1,1,1", "columns TIMESTAMP, ContextTokens, GeneratedTokens; or Timestamp"),
    ],
)
def test_an_ambiguous_trace_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(LabError, match=message):
        jobs_of(tmp_path, content)
