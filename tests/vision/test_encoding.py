"""When images are encoded, and what that does to other requests."""

import threading
import weakref
from dataclasses import replace

import pytest

from shunter import runtime
from shunter.backends.cpu import backend, host
from shunter.backends.cpu.program import CpuProgram
from shunter.errors import LoadError
from shunter.settings import Settings
from shunter.vision import pixels
from tests.vision.drawings import noise, user
from tests.vision.loaded import load
from tests.vision.tiny import tiny_vision_model

QUESTION = "tell me all that there is to tell about it"


@pytest.fixture(params=["idefics3", "minicpm"])
def folder(request):
    return tiny_vision_model(request.param)


@pytest.fixture
def decodes(monkeypatch):
    """The thread of each time that an image is decoded."""
    threads = []

    def noting(function):
        def noted(*arguments):
            threads.append(threading.current_thread().name)
            return function(*arguments)

        return noted

    for name in ("identify", "cut_tiles"):
        monkeypatch.setattr(pixels, name, noting(getattr(pixels, name)))
    return threads


def answer(loaded, messages, **fields):
    (update,) = loaded.engine.complete([loaded.request(messages, **fields)])
    assert update.error is None
    return update


def test_a_second_question_neither_decodes_nor_encodes_the_image(folder, decodes):
    image = noise(200, 200)
    with load(folder) as loaded:
        answer(loaded, [user(image, QUESTION)])
        assert [name.rpartition("_")[0] for name in decodes] == ["shunter-images"] * 2
        second = answer(loaded, [user(image, "and now")])
        moved = answer(loaded, [user("look", image, image)])
    assert len(decodes) == 2
    assert moved.cached_tokens == 0
    if folder.name == "idefics3":  # A hybrid resumes only where it kept a snapshot of its state.
        assert second.cached_tokens >= 160


def test_two_images_of_one_size_share_nothing(folder):
    chats = [[user(noise(200, 200, seed), QUESTION)] for seed in (1, 2)]
    with load(folder) as loaded:
        assert loaded.prompt(chats[0]).tokens == loaded.prompt(chats[1]).tokens
        first, second = (answer(loaded, messages) for messages in chats)
        assert answer(loaded, chats[1]).cached_tokens > 0
    assert second.cached_tokens == 0
    assert first.logprobs != second.logprobs


def test_another_scope_gains_nothing_from_an_image_that_has_been_seen(tiny, decodes):
    for salt in "ab":
        assert answer(tiny, [user(noise(90, 90, 7))], cache_salt=salt).cached_tokens == 0
    assert len(decodes) == 4


def test_answers_are_the_same_bits_however_they_are_computed(folder):
    chats = [[user(noise(150, 100 + 50 * n, n), QUESTION, noise(30, 30, n))] for n in range(3)]
    with load(folder, prefix_caching=False, threads=1) as loaded:
        alone = [answer(loaded, messages).logprobs for messages in chats]
    with load(folder, chunk_size=7, threads=2) as loaded:
        for _ in ("fresh", "cached"):
            together = loaded.engine.complete([loaded.request(messages) for messages in chats])
            assert [update.logprobs for update in together] == alone


def test_a_stream_flows_between_the_stages_of_an_image():
    with load(tiny_vision_model("idefics3"), speculative="off") as loaded:
        text = loaded.request([user("go on")], max_tokens=4000)
        pictured = loaded.request([user(noise(200, 200))])
        events, done = [], threading.Event()

        def encode():
            pieces = pictured.media[0].encode()
            while True:
                events.append("piece")
                try:
                    yield next(pieces)
                except StopIteration as finished:
                    return finished.value

        def listen(update):
            if update.request is text:
                events.append("token")
            elif update.finish:
                done.set()

        media = [replace(pictured.media[0], encode=encode)]
        loaded.engine.submit([text, replace(pictured, media=media)], listen)
        assert done.wait(60)
    assert events.count("piece") >= 10 * 6  # Tiles times stages.
    assert "piece piece" not in " ".join(events)


def test_an_image_that_has_been_read_takes_no_memory_while_the_answer_goes_on():
    with load(tiny_vision_model("gemma3"), prefix_caching=False) as loaded:
        request = loaded.request([user(noise(40, 40))])
        encoded, alive, done = [], [], threading.Event()

        def encode():
            rows = (yield from request.media[0].encode()).copy()
            encoded.append(weakref.ref(rows))
            return rows

        def listen(update):
            if update.finish:
                done.set()
            else:
                alive.append(encoded[0]() is not None)

        media = [replace(request.media[0], encode=encode)]
        loaded.engine.submit([replace(request, media=media)], listen)
        assert done.wait(60)
    assert not alive[-1]


def test_the_kv_pool_leaves_memory_for_the_tower_unless_that_is_declined(monkeypatch):
    def started(free, **settings):
        monkeypatch.setattr(host, "free_memory", lambda: free)
        folder = tiny_vision_model("gemma3")
        greedy = Settings(str(folder), max_kv_blocks=1 << 20, **settings)
        (loaded := runtime.start(greedy)).engine.close()
        return loaded

    scarce = backend.SERVER_BYTES + (16 << 20)
    text = started(scarce, mmproj="none")
    assert not text.image_reader
    with pytest.raises(LoadError, match="more memory than is free"):
        started(scarce)

    seeing = started(scarce + backend.IMAGE_BYTES)
    tower = sum(each.nbytes for stage in seeing.model.vision.stages for each in stage.plan.tensors)
    promised = seeing.backend.promised_bytes
    assert promised > backend.IMAGE_BYTES + tower
    assert seeing.program.blocks < text.program.blocks == started(scarce + promised).program.blocks


def test_the_tower_loads_at_the_first_image_that_finds_memory_for_it(monkeypatch):
    pictured = [user(noise(40, 40))]
    with load(tiny_vision_model("gemma3")) as loaded:
        with monkeypatch.context() as patch:
            patch.setattr(host, "free_memory", lambda: 0)
            (refused,) = loaded.engine.complete([loaded.request(pictured)])
            answer(loaded, [user(QUESTION)])
        answer(loaded, pictured)
    assert "more memory than is free" in refused.error


def test_an_image_whose_rows_are_not_finite_fails_alone(tiny, monkeypatch):
    sound = CpuProgram.__call__
    monkeypatch.setattr(CpuProgram, "__call__", lambda *rows: sound(*rows) * float("nan"))
    chats = [user(noise(40, 40, 99))], [user(QUESTION)]
    pictured, text = tiny.engine.complete([tiny.request(messages) for messages in chats])
    assert "not finite" in pictured.error
    assert text.error is None
