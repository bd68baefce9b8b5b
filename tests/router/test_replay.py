"""Streams of every shape, cut at every event."""

import json

import pytest

from shunter.router.relay import replay
from shunter.router.relay.replay import DivergedError, Transcript


def sse(events):
    return b"".join(
        (b"event: %b\n" % each["type"].encode() if "type" in each else b"")
        + b"data: %b\n\n" % json.dumps(each, separators=(",", ":")).encode()
        for each in events
    )


def completion(run, order=(0, 1, 0, 1, 1, 0)):
    head = {"id": f"cmpl-{run}", "created": run}
    counts = [order[:place].count(index) for place, index in enumerate(order)]
    deltas = [
        {"index": index, "text": f"{index}.{n}"} for index, n in zip(order, counts, strict=True)
    ]
    return [head | {"choices": [delta]} for delta in deltas]


def response(run, pauses=0):
    item = {"id": f"fc_{run}", "call_id": f"call_{run}", "name": "shunt"}
    whole = {"id": f"resp_{run}", "created_at": run, "output": []}
    events = [
        {"type": "response.created", "response": whole},
        *[{"type": "response.in_progress", "response": whole}] * pauses,
        {"type": "response.output_item.added", "item": item},
        {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": "{}"},
        {"type": "response.completed", "response": whole | {"output": [item]}},
    ]
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def message(run):
    return [
        {"type": "message_start", "message": {"id": f"msg_{run}", "usage": {"input_tokens": run}}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "Hi"}},
        {"type": "message_stop"},
    ]


def resume(sent, replayed):
    transcript = Transcript()
    transcript.record(sse(sent))
    resumed = transcript.replay()
    return sse(sent) + b"".join(resumed.feed(sse([event])) for event in replayed)


@pytest.mark.parametrize(
    ("first", "second", "least"),
    [
        (completion(1), completion(2), 1),
        (message(1), message(2), 1),
        (response(1, pauses=1), response(2, pauses=3), 3),
    ],
)
def test_a_stream_cut_anywhere_reads_as_the_first_engines(first, second, least):
    for cut in range(least, len(first) + 1):
        assert resume(first[:cut], second) == sse(first)


def test_each_engine_may_report_progress_of_its_own():
    def reading(run, *positions):
        empty = {"id": f"cmpl-{run}", "created": run, "choices": [{"index": 0, "text": ""}]}
        return [empty | {"prompt_progress": {"processed": position}} for position in positions]

    first = reading(1, 0, 512, 600) + completion(1)
    assert resume(first[:5], reading(2, 592, 600) + completion(2)) == sse(first)


def test_choices_may_interleave_differently():
    sent = completion(1)[:4]
    assert resume(sent, completion(2, (1, 1, 1, 0, 0, 0))) == sse(completion(1))


def test_nothing_new_gets_out_before_every_choice_has_matched():
    transcript = Transcript()
    transcript.record(sse(completion(1)[:2]))
    resumed = transcript.replay()
    assert resumed.feed(sse(completion(2, (0, 0, 0))) + b": keep-alive\n\n") == b": keep-alive\n\n"
    with pytest.raises(DivergedError):
        resumed.feed(sse([{"id": "cmpl-2", "created": 2, "choices": [{"index": 1, "text": "?"}]}]))


def test_a_transcript_past_its_limit_admits_that_it_is_incomplete(monkeypatch):
    monkeypatch.setattr(replay, "MAX_TRANSCRIPT_BYTES", 100)
    transcript = Transcript()
    transcript.record(sse(completion(1)))
    transcript.record(b":\n\n")
    assert not transcript.complete
