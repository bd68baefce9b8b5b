"""`/v1/responses`: OpenAI's newer dialect, without its stored state."""

import itertools
import time
from collections.abc import Iterator

from shunter.chat import validate
from shunter.chat.dialects import ResponsesInput
from shunter.chat.markup import Kind
from shunter.chat.tools import custom_input
from shunter.engine import Finish
from shunter.errors import RequestError
from shunter.server.bodies import Json, digest
from shunter.server.errors import explain
from shunter.server.intake import MAX_CHAT_BYTES
from shunter.server.routes.adapted import Narrator, RestatedRequest
from shunter.server.routes.chat import prepare_chat
from shunter.server.routes.openai import dropped_characters
from shunter.server.routing import Call, Reply, Router
from shunter.server.runs import Run, new_id
from shunter.server.service import Service

router = Router[Service]()

_REPEATED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "truncation"}


@router.post(
    "/v1/responses",
    body=ResponsesInput,
    reply=Json,
    events=Json,
    works=True,
    body_limit=MAX_CHAT_BYTES,
)
async def create_response(service: Service, call: Call) -> Reply:
    """Answers a conversation in the Responses dialect. It is never shortened, nor stored."""
    narrator = await digest(
        call.body, lambda body: _ResponseNarrator(validate(ResponsesInput, body), service.name)
    )
    asked = narrator.asked
    try:
        _, job = await prepare_chat(service, call, RestatedRequest, asked.as_chat)
    except RequestError as error:
        # Codex shortens its history only if it learns of this from an event.
        if asked.stream and error.code == "context_length_exceeded":
            return narrator.refusal(error)
        raise
    run = service.start(job, call, streamed=asked.stream, id_=narrator.id)
    return narrator.stream(run, call) if asked.stream else await narrator.whole(run)


class _ResponseNarrator(Narrator):
    def __init__(self, asked: ResponsesInput, model: str) -> None:
        super().__init__()
        self.asked = asked
        self.id = new_id("resp_")
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._heading = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "tools": [tool.model_dump(exclude_unset=True) for tool in asked.tools],
            **asked.model_dump(include={*_REPEATED, "tool_choice", "parallel_tool_calls"}),
        }

    def stamped(self, event: Json) -> Json:
        return {**event, "sequence_number": next(self._numbers)}

    def opening(self) -> list[Json]:
        return [{"type": "response.created", "response": self._heading}, self.filler()]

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

    def closing(self, run: Run) -> Iterator[Json]:
        response = self.document(run)
        yield {"type": f"response.{response['status']}", "response": response}

    def document(self, run: Run) -> Json:
        choice, usage = run.job.choices[0], run.job.usage()
        reason = {"reason": "max_output_tokens" if choice.finish is Finish.LENGTH else None}
        return self._heading | {
            "status": "incomplete" if choice.was_cut else "completed",
            "incomplete_details": reason if choice.was_cut else None,
            "output": self._items,
            **dropped_characters(run.job),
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

    def filler(self) -> Json:
        """Codex's idle timer does not notice comments."""
        return {"type": "response.in_progress", "response": self._heading}

    def failure(self, error: Exception) -> Json:
        detail = explain(error).body["error"]
        failure = {"code": detail["code"] or "server_error", "message": detail["message"]}
        failed = self._heading | {"status": "failed", "error": failure}
        return {"type": "response.failed", "response": failed}

    def _call(self, name: str) -> Json:
        item: Json = {"type": "function_call", "name": name, "arguments": ""}
        if offered := self.asked.offered.get(name):
            if offered.tool.type == "custom":
                item = {"type": "custom_tool_call", "input": ""}
            item["name"] = offered.tool.name
            if offered.namespace:
                item["namespace"] = offered.namespace
        return item | {"id": new_id("fc_"), "call_id": new_id("call")}

    def _item_event(self, stage: str) -> Json:
        return {
            "type": f"response.output_item.{stage}",
            "output_index": len(self._items) - 1,
            "item": self._items[-1],
        }

    def _text_event(self, kind: Kind, stage: str, **fields: str) -> Json:
        if kind is Kind.REASONING:
            return self._event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _event(self, type_: str, /, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{type_}", **place, **fields}


def _content(kind: Kind, text: str) -> Json:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
