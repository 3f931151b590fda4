"""The JSON Schema of every message, for clients in other languages."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from meshd_protocol import answers, api, messages
from meshd_protocol.errors import ERROR_DESCRIPTIONS
from meshd_protocol.files import FileUpload
from meshd_protocol.job import JobDocument
from meshd_protocol.models import WIRE_VERSION, InputModel
from meshd_protocol.results import ResultBatch
from meshd_protocol.services import TunnelReply, TunnelRequest
from meshd_protocol.terminal import TerminalInput, TerminalOutput

Models = tuple[type[BaseModel], ...]

_SUBJECTS: dict[str, Models] = {
    "submit": (JobDocument,),
    "events.<job>": (answers.JobEvent,),
    "heartbeat.<member>": (messages.Heartbeat,),
    "busy.<member>": (messages.Busy,),
    "inventory.<member>": (messages.Inventory,),
    "perf.<member>": (messages.Perf,),
    "sized.<member>": (messages.Sized,),
    "entered.<member>": (messages.FolderAnswer,),
    "logins.held": (messages.LoginsHeld,),
    "logins.all": (messages.Logins,),
    "enter.<member>": (messages.FolderQuestion,),
    "leader": (messages.Beacon,),
    "picks.<job>": (messages.Picks,),
    "lease.<member>": (messages.Orders,),
    "size.<member>": (messages.SizeRequest,),
    "tail.<member>": (messages.TailRequest, messages.Tail),
    "terminal.<member>": (TerminalInput, TerminalOutput),
    "tunnel.<member>": (TunnelRequest, TunnelReply),
    "store.results.<token>": (ResultBatch,),
}


class _Generator(GenerateJsonSchema):
    """Describes what the validators accept, where that is more or less than the field's type."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # pydantic leaves its own name on a bound that wraps a validator.
        described = super().generate_inner(schema)
        return {"exclusiveMinimum" if key == "gt" else key: value for key, value in described.items()}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        closed = {"additionalProperties": False} if issubclass(schema["cls"], InputModel) else {}
        return described | closed

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        described = super().function_before_schema(schema)
        if described.get("type") in ("number", "integer"):
            return {"anyOf": [described, {"type": "string", "description": "With a unit: 1h30m, or 512MiB."}]}
        return described

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        text = "Positions, as half-open spans: start, stop, start, stop, ..."
        return {"type": "array", "items": {"type": "integer", "minimum": 0}, "description": text}

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        return {"type": "string", "description": "Bytes in msgpack, and base64 in JSON."}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    ignored_warning_kinds = {"non-serializable-default"}


def schema() -> dict[str, Any]:
    """Build the schema. Its root validates a job document. Subjects are given without the fleet's name."""
    requests: dict[str, Models] = {name: (verb.request,) for name, verb in api.VERBS.items()}
    requests["upload"] += (FileUpload,)
    replies: dict[str, Models] = {name: (*verb.answers, answers.Failure) for name, verb in api.VERBS.items()}
    every = [model for table in (requests, replies, _SUBJECTS) for each in table.values() for model in each]
    references, definitions = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(every)], schema_generator=_Generator
    )

    def one_of(*models: type[BaseModel]) -> JsonSchemaValue:
        choices = [references[model, "validation"] for model in models]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}

    return {
        "$schema": _Generator.schema_dialect,
        "title": "meshd",
        **one_of(JobDocument),
        "version": WIRE_VERSION,
        "requests": {
            f"api.{verb}": {"request": one_of(*models), "answer": one_of(*replies[verb])}
            for verb, models in requests.items()
        },
        "messages": {subject: one_of(*models) for subject, models in _SUBJECTS.items()},
        "errors": {code.value: meaning for code, meaning in ERROR_DESCRIPTIONS.items()},
        **definitions,
    }
