"""A task as a request in a runtime's dialect."""

import json

from leyden.client.http import Client
from leyden.client.reply import Json
from leyden.client.runtime import Runtime
from leyden.errors import LeydenError
from leyden.extract import grammars
from leyden.extract.records.schema import PLACE
from leyden.extract.tasks import Decoding, Task


def _nested(path: tuple[str, ...], value: object) -> Json:
    """The path ("a", "b") gives {"a": {"b": value}}."""
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def _output_format(task: Task, runtime: Runtime) -> Json:
    schema = json.loads(task.schema)
    quotable = None if task.quotable_from is None else task.text[task.quotable_from :]
    if task.kinds is None and quotable is None:
        strict = "$defs" not in schema  # a server would refuse many of the schemas that users write
        return {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "reply", "strict": strict, "schema": schema},
            }
        }
    if not runtime.dialect.grammar_field or (task.kinds is None and runtime.name != "leyden"):
        raise LeydenError(f"{runtime.name} takes no grammar, which this run needs; use one runtime for all workers.")
    if task.kinds is None:
        record = {"$ref": PLACE, "$defs": schema["$defs"]}
        grammar = grammars.lark_for_records(record, str(quotable), task.decoding.compact)
    else:
        write = grammars.lark if runtime.name == "leyden" else grammars.gbnf
        grammar = write(task.kinds, quotable, task.decoding.compact)
    return _nested(runtime.dialect.grammar_field, grammar)


def request_body(task: Task, runtime: Runtime) -> Json:
    decoding, dialect = task.decoding, runtime.dialect
    if decoding.model != runtime.model:
        raise LeydenError(f"The run asks for the model {decoding.model}, but a worker has {runtime.model}.")
    body: Json = {
        "messages": [{"role": "system", "content": task.instructions}, {"role": "user", "content": task.text}],
        "max_tokens": decoding.max_tokens,
        "temperature": decoding.temperature,
        "top_p": 1,
        "seed": 0,
        **dialect.neutral,
    }
    body |= {"chat_template_kwargs": {"enable_thinking": True}} if decoding.thinking else dialect.no_thinking
    if decoding.salt:
        body["cache_salt"] = decoding.salt
    if decoding.thinking_budget is not None:
        if not dialect.budget_field:
            raise LeydenError(f"{runtime.name} has no field for a thinking budget.")
        body |= _nested(dialect.budget_field, decoding.thinking_budget)
    return body | _output_format(task, runtime)


async def takes_grammars(client: Client, runtime: Runtime, decoding: Decoding) -> bool:
    """Found by trying: the grammar allows only a word that the model has not been shown."""
    if not runtime.dialect.grammar_field:
        return False
    if decoding.thinking and runtime.name == "llama.cpp":  # the grammar would bind the thinking too
        return False
    grammar = 'start: "zq7"' if runtime.name == "leyden" else 'root ::= "zq7"'
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16} | runtime.dialect.no_thinking
    reply = await client.generate(body | _nested(runtime.dialect.grammar_field, grammar))
    if reply.error and not reply.refused:  # to go on without the grammar would change every task
        raise LeydenError(f"The model's server fails: {reply.error}")
    return reply.text.strip() == "zq7"
