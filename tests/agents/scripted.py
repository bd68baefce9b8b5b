"""The real server, except that a request can dictate the model's reply, token by token.

No small model writes every format, and none writes it on demand.
"""

from pathlib import Path

import numpy as np

from shunter.generation import Generator
from tests.support.server import serve

FAULT = "\0"
"""The engine fails the request when the script comes to this."""


class Script:
    """If the request has a grammar, that still does all its work, and must accept the script."""

    def __init__(self, tokens, faults, grammar):
        self._tokens, self._faults, self._grammar = tokens, faults, grammar
        self._position = 0

    def copy(self):
        return Script(self._tokens, self._faults, self._grammar and self._grammar.copy())

    def mask(self):
        token = self._tokens[self._position]
        if token in self._faults:
            raise RuntimeError("as scripted")
        if self._grammar:
            self._grammar.mask()
        words = np.zeros(token // 32 + 1, np.uint32)
        words[-1] = 1 << token % 32
        return words.view(np.int32)

    def advance(self, token):
        self._position += 1
        if self._grammar:
            self._grammar.advance(token)


def install():
    unscripted = Generator._constraint

    def constraint(generator, form, options):
        grammar = unscripted(generator, form, options)
        text = getattr(options, "chat_template_kwargs", {}).get("script")
        if text is None:
            return grammar
        encode, end = (
            generator.prompter.tokenizer.encode,
            min(generator.prompter.vocabulary.stop_tokens),
        )
        return Script([*encode(text), end], encode(FAULT), grammar)

    Generator._constraint = constraint


def serve_scripted(model, template, folder, *flags, prelude=""):
    path = folder / "template.jinja"
    path.write_text(template)
    prelude += (
        f"\nimport sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from tests.agents.scripted import install; install()"
    )
    return serve(model, "--chat-template", path, *flags, prelude=prelude)


def saying(text):
    """Keyword arguments for either SDK."""
    return {"extra_body": {"chat_template_kwargs": {"script": text}}}
