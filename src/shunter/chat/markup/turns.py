"""Finds out from a template how to make a model think, and which token ends its turn."""

import re
from collections.abc import Collection
from typing import NamedTuple

from shunter.chat.messages import Framing, Message
from shunter.chat.template import QUESTION, ChatTemplate

_THOUGHT = "probe-thought"
_ANSWER = Message(
    "assistant", "probe-answer", dict.fromkeys(("reasoning", "reasoning_content"), _THOUGHT)
)


class Switch(NamedTuple):
    """A template's variable that turns thinking on and off."""

    name: str
    on: object = True
    off: object = False

    def works(self, template: ChatTemplate, *before: Message) -> bool:
        on, off = (
            template.probe([*before, QUESTION], Framing(variables={self.name: setting}))
            for setting in (self.on, self.off)
        )
        return on != off


_SWITCHES = (
    Switch("enable_thinking"),
    Switch("thinking"),
    Switch("reasoning"),
    Switch("thinking_mode", "enabled", "disabled"),
    Switch("thinking_budget", -1, 0),
    Switch("reasoning_effort", "high", "no_think"),
)


def thinking_switch(template: ChatTemplate) -> Switch | None:
    # A template that merely prints a variable does not know the word that means off.
    known = (s for s in _SWITCHES if not isinstance(s.off, str) or s.off in template.source)
    return next((switch for switch in known if switch.works(template)), None)


def end_of_turn(template: ChatTemplate, added_tokens: Collection[str]) -> list[str]:
    """The last token after an answer, alike at a conversation's end and inside it, if any."""
    final, inner = (
        template.probe([QUESTION, _ANSWER, *later], Framing(add_generation_prompt=False))
        for later in ([], [QUESTION])
    )
    spellings = sorted((t for t in added_tokens if t.strip() and t in inner), key=len, reverse=True)
    tokens = re.compile("|".join(map(re.escape, spellings)) or "(?!)").findall
    before, _, after = final.partition(_ANSWER.content)
    between = inner.partition(_ANSWER.content)[2].partition(QUESTION.content)[0]
    # In some templates, nothing closes an answer but the opening of the next turn.
    shared = [token for token in tokens(after) if token in between]
    found = shared[-1:] if after.strip() else tokens(between)[:1]
    # One that also closes a thought would end a reply before its answer.
    return [token for token in found if token not in before.partition(_THOUGHT)[2]]
