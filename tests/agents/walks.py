"""Compiles grammars for the test formats, and finds what their masks let through."""

import random
from functools import cache

import numpy as np

from shunter.chat import Detokenizer
from shunter.generation.constraints import Compiler
from shunter.generation.shapes import Shape
from tests.agents.formats import FORMATS, meaning, parse, prompt, prompter

END = 0
CLOSERS = (b'"', b"}", b"]", b"@", b":", b'<|"|>', b"<|close|>", "｜DSML｜".encode())


@cache
def compiler(name):
    tokenizer = prompter(name).tokenizer
    return Compiler(tokenizer, tokenizer.size, [END])


def compiled(name, shape=None, **fields):
    shape = shape and Shape.model_validate(shape)
    return compiler(name).compile(prompt(name, **fields).form, shape, "field")


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def accepts(name, reply, shape=None, **fields):
    return admits(name, compiled(name, shape, **fields), reply)


def admits(name, start, reply):
    """Whether some tokens that spell the reply get through the masks, and may then end."""
    constraint, token_pieces = start.copy(), prompter(name).tokenizer.token_pieces
    rest = reply.encode()
    while rest:
        fitting = [int(t) for t in allowed(constraint) if rest.startswith(token_pieces[int(t)])]
        special = [t for t, text in token_pieces.special.items() if rest.startswith(text.encode())]
        if not fitting or not set(special) <= set(fitting):
            return False
        token = max(fitting, key=lambda token: len(token_pieces[token]))
        constraint.advance(token)
        rest = rest[len(token_pieces[token]) :]
    return END in allowed(constraint)


def tool(parameters, **fields):
    return [{"function": {"name": "book", "parameters": parameters, **fields}}]


def random_replies(name, count, shape=None, **fields):
    """The meanings of random paths through the masks. They lean towards closing what is open."""
    fields |= {"parallel_tool_calls": False, "enable_thinking": False}
    form, start, rng = (
        prompt(name, **fields).form,
        compiled(name, shape, **fields),
        random.Random(0),
    )
    token_pieces = prompter(name).tokenizer.token_pieces
    for _ in range(count):
        constraint, pieces, closing = start.copy(), [], b""
        detokenizer = Detokenizer(token_pieces, markers=form.marker_tokens if form else ())
        while True:
            tokens = allowed(constraint).tolist()
            if FORMATS[name].end_of_string and not closing and rng.random() < 0.2:
                closing = FORMATS[name].end_of_string.encode()
            closers = [t for t in tokens if token_pieces[t] == closing[:1]] if closing else []
            closing = closing[1:] if closers else b""
            if not closers and rng.random() < 0.2:
                closers = [t for t in tokens if token_pieces[t] in CLOSERS]
            if (token := rng.choice(closers or tokens)) == END:
                break
            constraint.advance(token)
            pieces.append(detokenizer.push(token))
        yield meaning(parse(form, pieces)) if form else ("", "".join(pieces), [])
