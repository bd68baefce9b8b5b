"""The published SmolVLM, downloaded once, through the `openai` client."""

import pytest

from shunter.checkpoints import locate
from tests.support.server import serve
from tests.vision import reference
from tests.vision.drawings import shape, user, word
from tests.vision.tiny import SMOLVLM

QUESTIONS = {
    "red": user(shape("circle", "red"), "What colour is the circle?", detail="low"),
    "triangle": user(shape("triangle", "blue"), "What shape is this?", detail="low"),
    # A strip is the cheapest image to tile: one row of four, and the overview.
    "harbour": user(word("HARBOUR", (800, 200)), "What word is written here?"),
}


@pytest.fixture(scope="module")
def server():
    with serve(SMOLVLM) as started:
        yield started


@pytest.mark.parametrize("truth", QUESTIONS)
def test_tokens_and_greedy_text_are_those_of_transformers(server, truth):
    folder, messages = locate(SMOLVLM), [QUESTIONS[truth]]
    prompt, answer = reference.greedy(folder, messages, 12)
    reply = server.openai.chat.completions.create(
        model=SMOLVLM, messages=messages, temperature=0, max_tokens=12
    )
    text = reply.choices[0].message.content
    assert server.post("/tokenize", {"messages": messages}).json["tokens"] == prompt
    assert text == reference.processor(folder).tokenizer.decode(answer, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(answer))
    assert truth in text.lower()
