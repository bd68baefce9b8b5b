"""Random histories that OpenAI and Anthropic accept. Each comes with the texts that it holds."""

import itertools

from shunter.chat import Caller, ChatInput
from shunter.protocols.anthropic import MessagesRequest
from shunter.protocols.responses import ResponsesRequest
from shunter.validation import validate
from tests.agents.formats import WEATHER

PIXEL = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
PIXEL_URL = f"data:image/gif;base64,{PIXEL}"


class History:
    """A series of steps in any order. Only a call and its result must come together."""

    def __init__(self, rng):
        self.rng = rng
        self.texts = []
        self._ids = itertools.count()
        self.has_tools = rng.random() < 0.7
        self.items = []
        steps = (self.user, self.user, self.answer, self.round, self.round, self.system)
        for _ in range(rng.randint(1, 7)):
            self.items += rng.choice(steps)()
        self.items += self.question() if rng.random() < 0.5 else self.round()
        if rng.random() < 0.2:
            self.items += self.system()

    def text(self):
        self.texts.append(f"text{len(self.texts)}x")
        return self.texts[-1]

    def question(self):
        """Without tools, an attachment that cannot be read is an error in the newest question."""
        return self.user() if self.has_tools else [{"role": "user", "content": self.text()}]

    def maybe(self, *makers):
        """What one of them makes, or nothing."""
        return [self.rng.choice(makers)()] if self.rng.random() < 0.5 else []

    def some(self, *makers):
        return [self.rng.choice(makers)() for _ in range(self.rng.randint(1, 3))]

    def content(self, *makers):
        return self.text() if self.rng.random() < 0.5 else self.some(*makers)

    def ids(self):
        return [f"call_{next(self._ids)}" for _ in range(self.rng.randint(1, 3))]

    def shuffled(self, items):
        return self.rng.sample(items, len(items))

    def text_part(self):
        return {"type": "text", "text": self.text()}

    def prompt(self, prompter):
        return prompter.chat(self.request(), Caller())


class Chat(History):
    def request(self):
        tools = [
            {"type": "function", "function": WEATHER},
            {"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}},
        ]
        return validate(ChatInput, {"messages": self.items, "tools": tools * self.has_tools})

    def system(self):
        role = self.rng.choice(["system", "developer"])
        return [{"role": role, "content": self.content(self.text_part)}]

    def user(self):
        content = self.content(
            self.text_part,
            lambda: {"type": "image_url", "image_url": {"url": PIXEL_URL}},
            lambda: {"type": "file", "file": {"file_id": "file-1"}},
            lambda: {"type": "tool_result", "tool_use_id": "1", "content": self.text()},
            lambda: {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
        )
        return [{"role": "user", "content": content}]

    def answer(self):
        (fields, *_) = self.rng.choices(
            [
                lambda: {"content": self.content(self.text_part), "reasoning_content": "Hm"},
                lambda: {"content": [{"type": "refusal", "refusal": self.text()}]},
                lambda: {"content": None, "refusal": self.text()},
                lambda: {"content": [{"type": "thinking", "thinking": "Hm"}, self.text_part()]},
                lambda: {"content": ""},
            ],
            [4, 1, 1, 1, 1],
        )
        return [{"role": "assistant", **fields()}]

    def round(self):
        def call(id_):
            if self.rng.random() < 0.3:
                return {
                    "id": id_,
                    "type": "custom",
                    "custom": {"name": "patch", "input": self.text()},
                }
            return {"id": id_, "type": "function", "function": function()}

        def function():
            return {"name": "weather", "arguments": f'{{"city": "{self.text()}"}}'}

        if self.rng.random() < 0.1:
            asked = {"role": "assistant", "function_call": function()}
            return [asked, {"role": "function", "name": "weather", "content": self.text()}]
        ids, content = self.ids(), "".join(self.maybe(self.text)) or None
        asked = {"role": "assistant", "content": content, "tool_calls": list(map(call, ids))}
        results = [
            {"role": "tool", "tool_call_id": id_, "content": "".join(self.maybe(self.text))}
            for id_ in self.shuffled(ids)
        ]
        return [asked | {"reasoning": "".join(self.maybe(lambda: "Hm"))}, *results]


class Messages(History):
    def request(self):
        tools = [
            {"name": "weather", "input_schema": WEATHER["parameters"]},
            {"type": "web_search_20250305", "name": "web_search"},
        ]
        body = {"messages": self.items, "tools": tools * self.has_tools, "max_tokens": 9}
        body["system"] = [{"type": "text", "text": text} for text in self._system]
        return validate(MessagesRequest, body).typed

    def __init__(self, rng):
        super().__init__(rng)
        self._system = self.maybe(self.text)

    def system(self):
        return [{"role": "system", "content": self.content(self.text_part)}]

    def blocks(self):
        def document(**source):
            return {"type": "document", "source": source, "title": self.text()}

        def found():
            content = [self.text_part()]
            return {"type": "search_result", "source": "s", "title": "t", "content": content}

        image = {"type": "base64", "media_type": "image/gif", "data": PIXEL}
        return (
            self.text_part,
            found,
            lambda: {"type": "image", "source": image},
            lambda: {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
            lambda: document(type="base64", media_type="application/pdf", data="JVBERg=="),
            lambda: document(type="text", media_type="text/plain", data=self.text()),
            lambda: document(type="content", content=[self.text_part()]),
        )

    def user(self):
        return [{"role": "user", "content": self.content(*self.blocks())}]

    def thought(self):
        return self.maybe(
            lambda: {"type": "thinking", "thinking": "Hm", "signature": "s"},
            lambda: {"type": "redacted_thinking", "data": "d"},
        )

    def answer(self):
        blocks = [*self.thought(), *self.maybe(self.text_part)]
        if self.rng.random() < 0.3:
            page = {"type": "web_search_result", "title": self.text(), "encrypted_content": "e"}
            query = {"query": self.text()}
            blocks += [
                {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": query},
                {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [page]},
                self.text_part(),
            ]
        return [{"role": "assistant", "content": blocks or self.text()}]

    def round(self):
        def reference():
            return {"type": "tool_reference", "tool_name": self.text()}

        ids = self.ids()
        calls = [
            {"type": "tool_use", "id": id_, "name": "weather", "input": {"city": self.text()}}
            for id_ in ids
        ]
        results = [
            {"type": "tool_result", "tool_use_id": id_, "content": content}
            for id_ in self.shuffled(ids)
            for content in [self.content(reference, *self.blocks())]
        ]
        return [
            {
                "role": "assistant",
                "content": [*self.thought(), *self.maybe(self.text_part), *calls],
            },
            {"role": "user", "content": [*results, *self.maybe(*self.blocks())]},
        ]


class Responses(History):
    def __init__(self, rng):
        super().__init__(rng)
        self._instructions = "".join(self.maybe(self.text))

    def request(self):
        tools = [{"type": "function", **WEATHER}, {"type": "custom", "name": "patch"}]
        body = {"input": self.items, "tools": tools * self.has_tools}
        body["instructions"] = self._instructions
        return validate(ResponsesRequest, body).typed

    def text_part(self):
        return {"type": "input_text", "text": self.text()}

    def parts(self):
        return self.content(
            self.text_part,
            lambda: {"type": "input_image", "image_url": PIXEL_URL, "detail": "auto"},
            lambda: {"type": "input_image", "file_id": "file-1", "detail": "auto"},
            lambda: {"type": "input_file", "file_data": "JVBERg==", "filename": "a.pdf"},
        )

    def system(self):
        role = self.rng.choice(["system", "developer"])
        return [{"role": role, "content": self.content(self.text_part)}]

    def user(self):
        return [{"type": "message", "role": "user", "content": self.parts()}]

    def preamble(self):
        return self.maybe(
            lambda: {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"},
            lambda: {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            lambda: {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}},
            lambda: {"type": "mcp_call", "id": "mcp_1", "name": "weather", "output": self.text()},
        )

    def said(self):
        content = self.some(
            lambda: {"type": "output_text", "text": self.text(), "annotations": []},
            lambda: {"type": "refusal", "refusal": self.text()},
        )
        return {"type": "message", "role": "assistant", "content": content}

    def answer(self):
        return [*self.preamble(), self.said()]

    def round(self):
        def function():
            arguments = f'{{"city": "{self.text()}"}}'
            return "function_call", {"name": "weather", "arguments": arguments}, self.parts()

        def custom():
            return "custom_tool_call", {"name": "patch", "input": self.text()}, self.parts()

        def shell():
            output = [{"stdout": self.text(), "stderr": "", "outcome": {"type": "timeout"}}]
            return "shell_call", {"action": {"commands": [self.text()]}}, output

        calls, results = [], []
        for id_ in self.ids():
            kind, fields, output = self.rng.choice([function, function, custom, shell])()
            calls.append({"type": kind, "call_id": id_, **fields})
            results.append({"type": f"{kind}_output", "call_id": id_, "output": output})
        return [*self.preamble(), *self.maybe(self.said), *calls, *self.shuffled(results)]
