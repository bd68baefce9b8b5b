"""`/v1/batch`: many raw requests in one call, in the server's shape or in its SDK's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from shunter.chat.inputs import MAX_PROMPTS, PromptInput
from shunter.chat.validation import Input
from shunter.errors import EngineError, RequestError
from shunter.generation import MAX_SEQUENCES, Job, check_logprobs
from shunter.server.bodies import Json, digest
from shunter.server.replies import LongReply
from shunter.server.routes import openai
from shunter.server.routes.completions import Completion, RawRequest, prepare_raw, raw_reply
from shunter.server.routing import Call, Reply, Router
from shunter.server.runs import Run
from shunter.server.service import Service

router = Router[Service]()


class RequestBatch(Input):
    requests: list[RawRequest] = Field(min_length=1, max_length=MAX_PROMPTS)


class PromptBatch(PromptInput, openai.OpenAIRequest):
    """The other fields apply to every prompt."""

    prompts: list[str] = Field(min_length=1, max_length=MAX_PROMPTS)


class Outcome(TypedDict):
    index: int
    result: NotRequired[Completion]
    error: NotRequired[str]


class Responses(TypedDict):
    responses: list[Outcome]


class Results(TypedDict):
    results: list[Completion]


@router.post("/v1/batch", body=RequestBatch | PromptBatch, reply=Responses | Results, works=True)
async def batch(service: Service, call: Call) -> Reply:
    """Runs raw requests together. `requests` gets `responses`, and `prompts` gets `results`."""

    def prepare(body: Json) -> tuple[str, list[Job]]:
        key = "prompts" if "prompts" in body and "requests" not in body else "requests"
        jobs: list[Job] = []
        for index, item in enumerate(_items(body, key)):
            with _blaming(index):
                jobs.append(prepare_raw(service, service.validate(RawRequest, item), call.caller))
            if sum(len(job.choices) for job in jobs) > MAX_SEQUENCES:
                raise RequestError(f"A batch can hold at most {MAX_SEQUENCES} choices", param=key)
        check_logprobs(jobs)
        return key, jobs

    key, jobs = await digest(call.body, prepare)
    runs = []
    for index, job in enumerate(jobs):
        with _blaming(index):
            runs.append(service.start(job, call))
    if key == "prompts":
        return LongReply({"results": [await raw_reply(service, run) for run in runs]})
    outcomes = [await _outcome(service, index, run) for index, run in enumerate(runs)]
    return LongReply({"responses": outcomes})


def _items(body: Json, key: str) -> list[Json]:
    items = body.get(key)
    if not isinstance(items, list) or not 1 <= len(items) <= MAX_PROMPTS:
        raise RequestError(f"{key} must be a list of 1 to {MAX_PROMPTS} items", param=key)
    if key == "prompts":
        return [{**body, "prompt": prompt} for prompt in items]
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise RequestError(f"Request {index}: it must be an object", param=key)
    return items


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(
            f"Request {index}: {error}", param=error.param, code=error.code
        ) from None


async def _outcome(service: Service, index: int, run: Run) -> Json:
    try:
        return {"index": index, "result": await raw_reply(service, run)}
    except EngineError as error:
        return {"index": index, "error": str(error)}
