"""Checks JSON from outside, and says in one line what is wrong with it."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails

from shunter.errors import RequestError

MAX_JSON_DEPTH = 64

Json = dict[str, Any]


class Input(BaseModel):
    """Unknown fields are ignored, and null asks for a field's default."""

    # Building every validator at import would slow the start.
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False, use_attribute_docstrings=True)

    meaningful_nulls: ClassVar[tuple[str, ...]] = ()
    """The fields in which null is a value like any other."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {k: v for k, v in data.items() if v is not None or k in cls.meaningful_nulls}

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        """Tells the OpenAPI document what validators do, which no field's type shows."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(core)
        cls.amend_schema(handler.resolve_ref_schema(schema))
        return schema


def require_either(schema: Json, name: str, *others: str) -> None:
    """As a condition, since tools read an `anyOf` here as a choice between two types."""
    schema["required"] = [each for each in schema.get("required", ()) if each != name]
    schema["if"] = {"anyOf": [{"required": [other]} for other in others]}
    schema["else"] = {"required": [name]}


InputT = TypeVar("InputT", bound=BaseModel)


def validate(kind: type[InputT], body: Mapping[str, Any]) -> InputT:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # Each member of a union reports its own failure. The one that got furthest was meant.
        problems = [(_path(body, problem), problem["msg"]) for problem in error.errors()]
        path, reason = max(problems, key=lambda problem: len(problem[0]))
        param = ".".join(path) or None
        reason = reason.removeprefix("Value error, ")
        raise RequestError(f"{param}: {reason}" if param else reason, param=param) from None


def nests_too_deeply(value: object, limit: int = MAX_JSON_DEPTH) -> bool:
    level = [value]
    for _ in range(limit):
        members = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, list | dict)
        )
        level = [item for items in members for item in items if isinstance(item, list | dict)]
        if not level:
            return False
    return True


def _path(value: Any, problem: ErrorDetails) -> list[str]:
    """Where a problem lies, without the names of union members that pydantic mixes in."""
    missing = problem["type"] == "missing"
    path = []
    for step in problem["loc"][: -1 if missing else None]:
        if step in value if isinstance(value, Mapping) else isinstance(step, int):
            path.append(str(step)[:64])
            # From Python, a list can also come as a set or an iterator.
            value = value[step] if hasattr(value, "__getitem__") else None
    return [*path, str(problem["loc"][-1])] if missing else path
