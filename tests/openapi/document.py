"""Holds requests and replies against an OpenAPI document, with `jsonschema`."""

import json
from urllib.parse import quote, urlencode

from jsonschema import Draft202012Validator

JSON = "application/json"
EVENTS = "text/event-stream"


def operations(document):
    for path, methods in document["paths"].items():
        yield from ((path, method, operation) for method, operation in methods.items())


def examples(operation):
    """Its bodies, or one None if it takes none."""
    if "requestBody" not in operation:
        return [None]
    return [
        each["value"] for each in operation["requestBody"]["content"][JSON]["examples"].values()
    ]


def example_url(path, operation):
    given = [each for each in operation.get("parameters", ()) if "example" in each]
    inside = {each["name"]: quote(each["example"], safe="") for each in given}
    query = {each["name"]: each["example"] for each in given if each["in"] == "query"}
    return path.format(**inside) + (f"?{urlencode(query)}" if query else "")


def closed(schema):
    """So that a field which the document leaves out is a fault too."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    shut = {"additionalProperties": False} if "properties" in schema else {}
    return shut | {key: closed(value) for key, value in schema.items()}


class Checked:
    """A client of a server that fails if the server's own document is wrong about any call."""

    def __init__(self, server, key=None):
        self.server = server
        self.headers = {"Content-Type": JSON} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.document = server.get("/openapi.json", self.headers).json
        self._closed = closed(self.document["components"])

    def operation(self, path):
        (found,) = self.document["paths"][path].items()
        return found

    def allows(self, path, body):
        schema = self.operation(path)[1]["requestBody"]["content"][JSON]["schema"]
        whole = schema | {"components": self.document["components"]}
        return Draft202012Validator(whole).is_valid(body)

    def call(self, path, body=None, *, url=None, headers=None):
        method, operation = self.operation(path)
        url = url or example_url(path, operation)
        answer = self.server.request(method.upper(), url, body, self.headers | (headers or {}))
        responses = operation["responses"]
        content = responses.get(str(answer.status), responses["default"])["content"]
        described = content[answer.headers.get_content_type()]
        if answer.headers.get_content_type() == EVENTS:
            lines = [line[6:] for line in answer.text.split("\n") if line.startswith("data: {")]
            assert lines
            schema, values = described["x-event-data"], map(json.loads, lines)
        else:
            schema, values = described["schema"], [answer.json if JSON in content else answer.text]
        # It allows any object, so it would hide every fault of the replies that were not picked.
        picked = {"PickedFields": isinstance(body, dict) and "response_fields" in body}
        components = {"schemas": self._closed["schemas"] | picked}
        validator = Draft202012Validator(schema | {"components": components})
        for value in values:
            assert validator.is_valid(value), (path, answer.status, value)
        if answer.status == 200 and body is not None:
            assert self.allows(path, body), (path, body)
        return answer
