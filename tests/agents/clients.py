"""One turn in each dialect, through the official packages, boiled down to what it said."""

import json
from dataclasses import dataclass, field
from functools import cache

import anthropic
from openai.lib.streaming.chat import ChatCompletionStreamState


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list
    ending: str
    """In chat's words."""
    ids: list = field(compare=False)
    replay: list = field(compare=False)
    """What the client adds to its history."""


def said(turn):
    return turn.reasoning, turn.text, turn.calls, turn.ending


def claude(server):
    return _anthropic(server.url)


@cache
def _anthropic(url):
    return anthropic.Anthropic(base_url=url, api_key="key", max_retries=0, timeout=120)


class Chat:
    @staticmethod
    def ask(server, history, tools, *, stream, required=False, limit=None, **options):
        reply = server.openai.chat.completions.create(
            model="any",
            messages=history,
            tools=[{"type": "function", "function": tool} for tool in tools],
            tool_choice="required" if required else "auto",
            max_tokens=limit,
            stream=stream,
            **options,
        )
        if stream:
            state = ChatCompletionStreamState()
            for chunk in reply:
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, _object(call.function.arguments)) for call in calls],
            choice.finish_reason,
            [call.id for call in calls],
            [message.model_dump(exclude_none=True)],
        )

    @staticmethod
    def results(ids, text):
        return [{"role": "tool", "tool_call_id": id_, "content": text} for id_ in ids]


class Responses:
    @staticmethod
    def ask(server, history, tools, *, stream, required=False, limit=None, **options):
        options |= {"model": "any", "input": history, "max_output_tokens": limit}
        options["tools"] = [{"type": "function", **tool} for tool in tools]
        options["tool_choice"] = "required" if required else "auto"
        if stream:
            with server.openai.responses.stream(**options) as events:
                *_, last = events
            reply = last.response
        else:
            reply = server.openai.responses.create(**options)
        calls = [item for item in reply.output if item.type == "function_call"]
        ending = "tool_calls" if calls else "stop"
        return Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, _object(call.arguments)) for call in calls],
            {"completed": ending, "incomplete": "length"}[reply.status],
            [call.call_id for call in calls],
            [item.model_dump(exclude_none=True) for item in reply.output],
        )

    @staticmethod
    def results(ids, text):
        return [{"type": "function_call_output", "call_id": id_, "output": text} for id_ in ids]


class Messages:
    @staticmethod
    def ask(server, history, tools, *, stream, required=False, limit=None, **options):
        options |= {"model": "any", "messages": history, "max_tokens": limit or 4096}
        options["tools"] = [
            {
                "name": t["name"],
                "description": t["description"],
                "input_schema": t.get("parameters"),
            }
            for t in tools
        ]
        options["tool_choice"] = {"type": "any" if required else "auto"}
        options["thinking"] = {"type": "adaptive"}
        if stream:
            with claude(server).messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = claude(server).messages.create(**options)
        calls = [block for block in reply.content if block.type == "tool_use"]
        endings = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        endings["stop_sequence"] = "stop"
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            endings[reply.stop_reason],
            [call.id for call in calls],
            [{"role": "assistant", "content": reply.content}],
        )

    @staticmethod
    def results(ids, text):
        blocks = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_ in ids]
        return [{"role": "user", "content": blocks}]


DIALECTS = [Chat, Responses, Messages]


def named_events(answer):
    assert answer.status == 200, answer.text
    events = []
    for block in answer.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def _object(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}
