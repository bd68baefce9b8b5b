"""Replies and events in the shape of OpenAI's Responses API."""

import itertools
from collections.abc import Iterator

from shunter.chat.markup import Kind
from shunter.chat.tools import custom_input
from shunter.engine import Finish
from shunter.generation import Generation
from shunter.http.errors import explain
from shunter.protocols.llama_server.timings import timings
from shunter.protocols.responses.request import ResponsesRequest
from shunter.protocols.writer import BlockWriter, Served, dropped_characters, new_id
from shunter.validation import Json

_REPEATED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "truncation"}


class ResponseWriter(BlockWriter):
    id_prefix = "resp_"

    def __init__(self, served: Served, request: ResponsesRequest) -> None:
        super().__init__(served)
        self._offered = request.offered
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._heading = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "tools": [tool.model_dump(exclude_unset=True) for tool in request.tools],
            **request.model_dump(include={*_REPEATED, "tool_choice", "parallel_tool_calls"}),
        }

    def opening(self, generation: Generation | None = None) -> list[Json]:
        return [self._numbered("created", response=self._heading), *self.keep_alive()]

    def open(self, kind: Kind, name: str) -> Iterator[Json]:
        item: Json
        match kind:
            case Kind.CALL:
                item = self._call(name)
            case Kind.REASONING:
                item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
            case _:
                item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        item["status"] = "in_progress"
        self._items.append(item)
        yield self._item_event("added")
        if kind is not Kind.CALL:
            yield self._event("content_part.added", content_index=0, part=_content(kind, ""))

    def grow(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind is not Kind.CALL:
            yield self._text_event(kind, "delta", delta=text)
        elif self._items[-1]["type"] == "function_call":
            yield self._event("function_call_arguments.delta", delta=text)

    def close(self, kind: Kind, text: str, *, complete: bool) -> Iterator[Json]:
        item = self._items[-1]
        item["status"] = "completed" if complete else "incomplete"
        match item["type"]:
            case "function_call":
                item["arguments"] = text
                yield self._event("function_call_arguments.done", name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = custom_input(text)
                yield self._event("custom_tool_call_input.delta", delta=item["input"])
                yield self._event("custom_tool_call_input.done", input=item["input"])
            case _:
                item["content"] = [part := _content(kind, text)]
                yield self._text_event(kind, "done", text=text)
                yield self._event("content_part.done", content_index=0, part=part)
        yield self._item_event("done")

    def closing(self, generation: Generation) -> Iterator[Json]:
        yield from super().closing(generation)
        response = self.so_far(generation)
        yield self._numbered(response["status"], response=response, timings=timings(generation))

    def so_far(self, generation: Generation) -> Json:
        choice, usage = generation.choices[0], generation.usage()
        reason = {"reason": "max_output_tokens" if choice.finish is Finish.LENGTH else None}
        return self._heading | {
            "status": "incomplete" if choice.was_cut else "completed",
            "incomplete_details": reason if choice.was_cut else None,
            "output": self._items,
            **dropped_characters(generation),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def keep_alive(self) -> list[Json]:
        return [self._numbered("in_progress", response=self._heading)]

    def failure(self, error: Exception) -> Json:
        detail = explain(error).body["error"]
        failure = {"code": detail["code"] or "server_error", "message": detail["message"]}
        failed = self._heading | {"status": "failed", "error": failure}
        return self._numbered("failed", response=failed)

    def _call(self, name: str) -> Json:
        item: Json = {"type": "function_call", "name": name, "arguments": ""}
        if offered := self._offered.get(name):
            if offered.tool.type == "custom":
                item = {"type": "custom_tool_call", "input": ""}
            item["name"] = offered.tool.name
            if offered.namespace:
                item["namespace"] = offered.namespace
        return item | {"id": new_id("fc_"), "call_id": new_id("call")}

    def _item_event(self, stage: str) -> Json:
        index = len(self._items) - 1
        return self._numbered(f"output_item.{stage}", output_index=index, item=self._items[index])

    def _text_event(self, kind: Kind, stage: str, **fields: str) -> Json:
        if kind is Kind.REASONING:
            return self._event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _event(self, type_: str, /, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._numbered(type_, **place, **fields)

    def _numbered(self, type_: str, /, **fields: object) -> Json:
        return {"type": f"response.{type_}", **fields, "sequence_number": next(self._numbers)}


def _content(kind: Kind, text: str) -> Json:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
