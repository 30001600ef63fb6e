"""Whether a server has read all of a prompt. Some cut one that is too long for their context, and do not say so."""

from leyden.client.http import Client
from leyden.client.reply import Json, Reply
from leyden.client.runtime import Runtime
from leyden.extract.documents.sections import estimated_tokens
from leyden.extract.tasks import Task

_PADDING_WORDS = 64
_ADVICE = "give it a longer one, or lower --section-tokens"


class OverflowWatch:
    def __init__(self, client: Client, runtime: Runtime) -> None:
        self._client = client
        self._runtime = runtime
        self._longest_whole = 0  # estimated tokens of a prompt that is known to have been read whole

    async def complaint(self, task: Task, body: Json, reply: Reply) -> str | None:
        """For a reply that has ended well."""
        if await self._cut_the_prompt(task, body, reply):
            return f"the server's context is too short, so it has cut the section; {_ADVICE}"
        ran_out = reply.finish == "length" and 0 < (reply.output_tokens or 0) < task.decoding.max_tokens
        slid = (reply.prompt_tokens or 0) + (reply.output_tokens or 0) > (self._runtime.context or float("inf"))
        return (
            f"the server's context is too short for the section and its reply; {_ADVICE}" if ran_out or slid else None
        )

    async def _cut_the_prompt(self, task: Task, body: Json, reply: Reply) -> bool:
        estimate = estimated_tokens(task.instructions + task.text)
        context, counted = self._runtime.context, reply.prompt_tokens
        refuses = self._runtime.dialect.refuses_overflow
        if not counted:
            return bool(context and estimate > context and not refuses)
        if counted < len(task.text.split()) or (context and counted >= context - 1):
            return True  # a word takes a token at least
        if refuses or estimate <= self._longest_whole or (context and 2 * estimate < context):
            return False
        # If more words do not count as more tokens, it is cutting. They come first, where no cache can hide them.
        system, *others = body["messages"]
        padded = system | {"content": "so " * _PADDING_WORDS + system["content"]}
        longer = await self._client.generate(body | {"messages": [padded, *others], "max_tokens": 1})
        if longer.prompt_tokens and longer.prompt_tokens < counted + _PADDING_WORDS // 2:
            return True
        if longer.prompt_tokens or longer.refused:
            self._longest_whole = max(estimate, self._longest_whole)
        return False
