"""A vision model in this process, with access to its logits and to the tower's work."""

from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace

from shunter import runtime
from shunter.backends.step import Readout
from shunter.chat import Caller, Prompter
from shunter.generation import GenerationOptions, Generator
from shunter.settings import BackendChoice, Precision, Settings


class Loaded:
    def __init__(self, started, chat):
        self.engine = started.engine
        self.generator = Generator(started, chat)
        self._prompter = self.generator.prompter
        self._reader = started.image_reader

    def within(self, window):
        """The same model, with a smaller window for its prompts."""
        small, generator = copy(self), self.generator
        small._prompter = Prompter(
            generator.prompter.vocabulary,
            generator.task,
            window,
            tokenizer=self._prompter.tokenizer,
            image_reader=self._reader,
        )
        return small

    def prompt(self, messages, **fields):
        (prompt,) = self._prompter.read(
            {"messages": messages, "max_tokens": 8, **fields}, Caller(), chat=True
        )
        return prompt

    def text(self, messages, **fields):
        tokens = self.prompt(messages, **fields).tokens
        return self.generator.prompter.tokenizer.decode(tokens, skip_special_tokens=False)

    def request(self, messages, **fields):
        options = GenerationOptions(temperature=0, logprobs=2, ignore_eos=True)
        return (
            self.generator.continuing([self.prompt(messages, **fields)], options).choices[0].request
        )

    def logits(self, messages):
        """The prompt's tokens, and the logits at each."""
        request = replace(self.request(messages), max_tokens=0, readout=Readout.LOGITS)
        (update,) = self.engine.complete([request])
        assert update.error is None
        return list(request.prompt), update.rows


@contextmanager
def load(model, backend="cpu", chat=None, **settings):
    settings = Settings(
        str(model), backend=BackendChoice(backend), dtype=Precision.FLOAT32, **settings
    )
    started = runtime.start(settings)
    with closing(started.engine):
        yield Loaded(started, chat)
