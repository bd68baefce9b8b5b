"""`shunter`, except that a request can dictate the model's reply, token by token.

No small model writes every format, and none writes it on demand. All else is the real server.
"""

import numpy as np

from shunter.cli import main
from shunter.generation import Generator

FAULT = "\0"
"""The engine fails the request when the script comes to this."""


class Script:
    def __init__(self, tokens, fault):
        self._tokens = tokens
        self._fault = fault

    def copy(self):
        return Script(self._tokens, self._fault)

    def mask(self):
        token = self._tokens[0]
        if token == self._fault:
            raise RuntimeError("as scripted")
        words = np.zeros(token // 32 + 1, np.uint32)
        words[-1] = 1 << token % 32
        return words.view(np.int32)

    def advance(self, token):
        self._tokens = self._tokens[1:]


def constraint(generator, form, options, unscripted=Generator._constraint):
    text = getattr(options, "chat_template_kwargs", {}).get("script")
    if text is None:
        return unscripted(generator, form, options)
    encode = generator.prompter.codec.encode
    return Script([*encode(text), min(generator.vocabulary.stop_tokens)], *encode(FAULT))


def saying(text):
    """Keyword arguments for either SDK."""
    return {"extra_body": {"chat_template_kwargs": {"script": text}}}


if __name__ == "__main__":
    Generator._constraint = constraint
    main()
