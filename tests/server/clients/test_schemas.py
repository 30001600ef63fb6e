"""Schemas that the real Zod and pydantic write. A random model fills them in, and each library checks the replies."""

import datetime
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.running import server
from tests.server.clients.node import run_script
from tests.server.scripts import HELLO


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog", "wolf"]
    good: bool


class Tree(BaseModel):
    next: "Tree | None"


PYDANTIC_TYPES = {
    "long": Annotated[str, Field(min_length=1, max_length=10_000)],
    "pattern": Annotated[str, Field(pattern=r"^[a-z]{2}-\d+$", max_length=200)],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "share": Annotated[float, Field(gt=0, le=1)],
    "date": datetime.date,
    "uuid": uuid.UUID,
    "address": ipaddress.IPv4Address,
    "colour": Colour | None,
    "set of an enum": set[Colour],
    "tuple": tuple[bool, Colour],
    "keys of an enum": dict[Colour, bool],
    "keys of a literal": dict[Literal["a", "b"], bool],
    "short keys": dict[Annotated[str, Field(max_length=3)], bool],
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive": Tree,
}


@pytest.fixture(scope="module")
def replies(hybrid, tmp_path_factory):
    """Finished replies under a strict schema. The model's tokens are bytes, and it is nudged to close what it opens."""
    with server(hybrid, tmp_path_factory.mktemp("log") / "log") as api:
        ids = {text: api.http.post("/tokenize", json={"prompt": text}).json()["tokens"][0] for text in '"}]@!'}
        biases = dict.fromkeys(ids.values(), 4) | {ids["}"]: 7}

        def ask(schema):
            format = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}
            body = {"messages": [HELLO], "response_format": format, "logit_bias": biases, "seed": 0, "n": 4}
            response = api.http.post("/v1/chat/completions", json=body | {"max_tokens": 300})
            assert response.status_code == 200, (schema, response.text)
            choices = response.json()["choices"]
            finished = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
            assert finished, schema
            for text in finished:
                jsonschema.validate(json.loads(text), schema)
            return finished

        yield ask


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_accepts_the_replies(replies, name):
    model = pydantic.create_model("Reply", value=PYDANTIC_TYPES[name])
    for text in replies(model.model_json_schema()):
        assert "value" in model.model_validate_json(text).model_fields_set


def test_zod_3_and_4_accept_the_replies(replies, tmp_path):
    schemas = run_script("zod_types.js", tmp_path)
    assert len(schemas) > 40
    values = {name: [json.loads(text) for text in replies(schema)] for name, schema in schemas.items()}
    del values["email 3"], values["datetime 3"]  # Zod 3 takes less than the formats that its schemas name
    wrong = {"email 4": [*values["email 4"], {"value": ".a@b.cd"}]}
    assert run_script("zod_types.js", tmp_path, json.dumps(values | wrong)) == [["email 4", {"value": ".a@b.cd"}]]
