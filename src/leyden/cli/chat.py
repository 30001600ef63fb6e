"""leyden chat"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from leyden.cli.options import (
    MODEL_HELP,
    BlockDrafter,
    Device,
    Force,
    MaxModelLen,
    Speculate,
    Threads,
    given_options,
    model_names,
    service_names,
    speculation,
)

_SERVER = "With a running server, where MODEL may be left out"
_FOR_THE_ENGINE = {"--max-model-len", "--device", "--threads", "--speculate", "--drafter", "--force"}


def chat(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=model_names)] = None,
    prompt: Annotated[
        str | None, typer.Argument(help="One question, which piped input joins. Without it, the chat is interactive.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat a sampled reply.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    max_model_len: MaxModelLen = None,
    device: Device = "auto",
    threads: Threads = None,
    speculate: Speculate = "auto",
    drafter: BlockDrafter = None,
    force: Force = False,
    name: Annotated[
        str | None,
        typer.Option(help="A service of `leyden up`.", rich_help_panel=_SERVER, autocompletion=service_names),
    ] = None,
    url: Annotated[str | None, typer.Option(help="Any OpenAI-compatible server.", rich_help_panel=_SERVER)] = None,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key.", rich_help_panel=_SERVER)] = None,
    served: Annotated[
        str | None,
        typer.Option("--model", "-m", help="One of its models, or a part of a name.", rich_help_panel=_SERVER),
    ] = None,
) -> None:
    """Talk to a model. The answer streams to stdout; its thinking and its speed go to stderr."""
    from leyden.cli.chatting.dialogue import Answerer, Dialogue, with_piped_input

    with_server = name is not None or url is not None
    misplaced = given_options(context).keys() & (_FOR_THE_ENGINE if with_server else {"--api-key-file", "--model"})
    if misplaced:
        reason = "a running server has its own." if with_server else "it needs --name or --url."
        raise typer.BadParameter(reason, param_hint=min(misplaced))
    if with_server and prompt is None:
        model, prompt = None, model
    if model and served:
        raise typer.BadParameter("it contradicts MODEL.", param_hint="--model")
    if not (with_server or model):
        raise typer.BadParameter("give one, such as smollm2-360m, or else --name or --url.", param_hint="MODEL")
    question = None if prompt is None else with_piped_input(prompt)

    answer: Answerer
    if with_server:
        from leyden.cli.addresses import address_of
        from leyden.cli.chatting.remote import Server

        target = address_of(url, name, api_key_file).target(model or served)
        answer = Server(target, {"temperature": temperature, "seed": seed, "max_tokens": max_tokens}).answer
    else:
        from leyden.cli.chatting import local
        from leyden.hub.downloaded import full_name
        from leyden.library import LLM, Sampling
        from leyden.runtimes.sizing import demand_for, require_room

        model = full_name(str(model))
        sampling = Sampling(temperature=temperature, seed=seed, max_tokens=max_tokens)
        drafts = speculation(speculate)
        if not force:
            require_room(model, device, demand_for(max_model_len, drafts, drafter), ("--max-model-len", "--speculate"))
        llm = LLM(model, device=device, threads=threads, max_model_len=max_model_len, speculate=drafts, drafter=drafter)
        answer = partial(local.answer, llm, sampling)
    dialogue = Dialogue(answer, system)
    if question is None:
        dialogue.converse()
    else:
        dialogue.say(question)
