"""Answers against the original runtime's, and their independence from everything else."""

import asyncio
import json
import shutil

import pytest

from shunter.backends.step import BLOCK_SIZE
from shunter.decisions import Rejection, TooLong
from shunter.errors import LoadError, OverloadedError
from tests.decisions.vela import PACKAGES, assert_matches, cases, deciding, query
from tests.support.models import DATA
from tests.support.server import wait_for

members = pytest.mark.parametrize("member", PACKAGES)

NOUL = {"type": "noul", "instructions": "Is the parcel late?"}
SPAN = {"type": "span", "criteria": {"place": None}}
SENTENCE = "The parcel left the depot on Monday and never arrived. "


def decide_all(decider, queries, **options):
    async def reply(body):
        return (await decider.decide(body)).reply

    async def together():
        return await asyncio.gather(*map(reply, queries), **options)

    return asyncio.run(together())


def decide(decider, body):
    return asyncio.run(decider.decide(body)).reply


def short_requests(member):
    return [c["request"] for name, c in cases(member, 200).items() if not name.startswith("long")]


@members
def test_the_torch_back_end_gives_the_originals_answers(member):
    """The native back end's are checked over HTTP."""
    with deciding(member, "torch", truncate_state=True) as (decider, _):
        for name, case in cases(member, 200).items():
            assert_matches(decide(decider, case["request"]), case["response"], name)


@members
def test_the_model_reads_the_tokens_that_the_original_gave_it(member):
    traces = json.loads((DATA / "vela" / "traces.json").read_text())["traces"]
    with deciding(member, truncate_state=True) as (decider, _):
        for trace in (each for each in traces if each["member"] == f"vela2-{member}"):
            rows = decider.prepare(cases(member)[trace["name"]]["request"]).rows
            assert [row.input_tokens for row in rows] == [s["length"] for s in trace["sequences"]]
            for row, sequence in zip(rows, trace["sequences"], strict=True):
                tokens = row.prefix + [token for block in row.blocks for token in block.tokens]
                assert tokens == sequence.get("token_ids", tokens)


@members
@pytest.mark.parametrize(
    "settings",
    [{}, {"threads": 1, "chunk_size": 37, "max_batch_size": 3}, {"prefix_caching": False}],
    ids=["default", "cramped", "uncached"],
)
def test_an_answer_is_bit_identical_alone_and_among_others(member, settings):
    requests = [*short_requests(member), cases(member)["long-span-windows"]["request"]]
    with deciding(member) as (decider, _):
        alone = [decide(decider, request) for request in requests]
    with deciding(member, **settings) as (decider, engine):
        assert decide_all(decider, requests + requests[::-1]) == alone + alone[::-1]
        assert engine.stats().peak_running > 1


@pytest.mark.parametrize("repeats", [1, 30])
def test_the_decoder_reads_each_state_once_however_many_arrive_together(repeats):
    questions = {f"q{i}": NOUL | {"instructions": f"Is it day {i}?"} for i in range(7)}
    # More states than the engine keeps snapshots, so the second round finds only their pages.
    queries = [query("decoder", f"{i}. " + SENTENCE * repeats, **questions) for i in range(20)]
    with deciding("decoder") as (decider, engine):
        for rounds in (1, 2):
            once = sum(reply["usage"]["input_tokens"] for reply in decide_all(decider, queries))
            stats = engine.stats()
            # Each question rereads the state's last, partial block.
            allowed = rounds * (once + 20 * 6 * (BLOCK_SIZE - 1))
            assert stats.prompt_tokens - stats.cached_prompt_tokens <= allowed


@pytest.mark.parametrize(
    ("member", "state", "questions"),
    [
        # The answer fills the window, which leaves windows of one token for the request.
        (
            "unified",
            {"request": SENTENCE * 20, "answer": SENTENCE * 100},
            {"a": NOUL, "b": SPAN | {"over": "request"}},
        ),
        ("decoder", SENTENCE * 100, {str(i): SPAN for i in range(200)}),
    ],
    ids=["tiny-windows", "many-spans"],
)
def test_a_query_that_asks_too_much_is_refused_before_any_work(member, state, questions):
    with deciding(member, truncate_state=True) as (decider, engine):
        with pytest.raises(TooLong, match="the limit for one request"):
            decide(decider, query(member, state, **questions))
        assert engine.stats().steps == 0


def test_span_instructions_cannot_stretch_a_row_past_the_window():
    """They count against no budget, and the budget has a floor."""
    body = query("decoder", "Rome", q=SPAN | {"instructions": SENTENCE * 10})
    with deciding("decoder") as (decider, _):
        window = decider.prepare(body).rows[0].input_tokens - 1
    with (
        deciding("decoder", max_model_len=window) as (decider, _),
        pytest.raises(TooLong, match=f"do not fit the {window}-token window"),
    ):
        decide(decider, body)


def test_truncating_cuts_a_huge_part_unless_it_must_be_read_whole(monkeypatch):
    long = query("decoder", SENTENCE * 200, q=NOUL)
    with deciding("decoder", max_model_len=256, truncate_state=True) as (decider, _):
        expected = decide(decider, long)
        monkeypatch.setattr("shunter.decisions.parts.MAX_CHARACTERS", 5000)
        assert decide(decider, long) == expected
        with pytest.raises(TooLong, match="at most 5,000 characters"):
            decide(decider, long | {"questions": {"q": SPAN}})


def test_only_queries_beyond_the_queue_are_turned_away():
    body = cases("decoder")["five-kinds-three-parts"]["request"]
    with deciding("decoder", max_batch_size=2, max_queue=1) as (decider, _):
        results = decide_all(decider, [body] * 5, return_exceptions=True)
    assert [type(result) for result in results] == [dict] * 3 + [OverloadedError] * 2


def test_cancelling_a_query_stops_its_work():
    body = query("decoder", SENTENCE * 2000, q=SPAN)

    async def abandon(decider, engine):
        task = asyncio.create_task(decider.decide(body))
        while not engine.stats().steps:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    with deciding("decoder") as (decider, engine):
        total = sum(row.input_tokens for row in decider.prepare(body).rows)
        asyncio.run(abandon(decider, engine))
        wait_for(lambda: engine.stats().running == engine.stats().waiting == 0)
        assert engine.stats().prompt_tokens < total / 2


@pytest.mark.parametrize(("setting", "adjusted"), [("on", True), ("TRUE", True), ("0", False)])
def test_noul_calibration_changes_only_noul_questions(monkeypatch, setting, adjusted):
    case = cases("decoder")["five-kinds-three-parts"]
    expected = case["response"]
    nouls = [id_ for id_, sent in case["request"]["questions"].items() if sent["type"] == "noul"]
    assert nouls
    for id_ in nouls if adjusted else ():
        p = expected["answers"][id_]["noul"]
        odds = (p / (1 - p)) ** (1 / 2.0) * 2.718281828**0.25  # The package's T and b.
        expected["answers"][id_]["noul"] = odds / (1 + odds)
    monkeypatch.setenv("VELA2_NOUL_CALIBRATION", setting)
    with deciding("decoder") as (decider, _):
        assert_matches(decide(decider, case["request"]), expected, setting)


def test_without_the_broad_head_the_router_answers(tmp_path):
    package = shutil.copytree(PACKAGES["decoder"], tmp_path / "package")
    (package / "broad_head.safetensors").unlink()
    with deciding("decoder") as (decider, _):
        routed = decide(decider, query("decoder", SENTENCE, q=SPAN | {"head": "router"}))
    with deciding("decoder", package=package) as (decider, _):
        assert decide(decider, query("decoder", SENTENCE, q=SPAN)) == routed
        with pytest.raises(Rejection, match="no broad head"):
            decide(decider, query("decoder", SENTENCE, q=SPAN | {"head": "broad"}))


def test_a_faulty_calibration_stops_the_load(tmp_path):
    path = shutil.copytree(PACKAGES["unified"], tmp_path / "package") / "calibration.json"
    path.write_text(path.read_text().replace("1.37", "0"))
    with (
        pytest.raises(LoadError, match=r"calibration\.json: temperature\.choice"),
        deciding("unified", package=path.parent),
    ):
        pass
