"""Arguments that several commands take."""

import re
from typing import Annotated, Any

import typer


def model_names(incomplete: str) -> list[str]:
    """For a shell's completion. With none, the shell offers files."""
    from leyden.hub.downloaded import downloaded
    from leyden.hub.sources import pins

    names = [*(model.name for model in downloaded()), *pins()]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]


def service_names(incomplete: str) -> list[str]:
    from leyden.files import home

    names = sorted(path.parent.name for path in home().glob("services/*/service.json"))
    return [name for name in names if name.startswith(incomplete)]


MODEL_HELP = "A folder, a GGUF, owner/model[:QUANT] on Hugging Face, or a name from `leyden models` or a part of one."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=model_names)]
ModelOrAll = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]", help=MODEL_HELP, show_default="all that are downloaded", autocompletion=model_names
    ),
]
Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cpu|cuda[:N]|interpreter",
        help="auto takes a GPU if the model fits on it and it passes a self-test. interpreter is for tests.",
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Start even if the model does not fit in memory.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Compute threads.", show_default="one for each usable core")]
MaxModelLen = Annotated[
    int | None,
    typer.Option(min=2, help="Tokens of prompt and reply together.", show_default="the model's, if memory allows"),
]
Speculate = Annotated[
    str, typer.Option(metavar="auto|off|N", help="Draft tokens in a step. It never changes the answer.")
]
BlockDrafter = Annotated[
    str | None,
    typer.Option(
        "--drafter",
        metavar="NAME_OR_FOLDER",
        help="A DFlash or DSpark drafter for the model, such as lightning-dspark.",
    ),
]


def given_options(context: typer.Context) -> dict[str, list[str]]:
    """Those on the command line, each by its flag, as the words that would give it again."""
    given = {}
    for parameter in context.command.params:
        name, flag = str(parameter.name), parameter.opts[0]
        source = context.get_parameter_source(name)
        if not (flag.startswith("--") and source and source.name == "COMMANDLINE"):
            continue
        value = context.params[name]
        if isinstance(value, bool):
            given[flag] = [flag if value else parameter.secondary_opts[0]]
        else:
            given[flag] = [f"{flag}={one}" for one in (value if isinstance(value, list | tuple) else [value])]
    return given


def speculation(given: str) -> int | str:
    return int(given) if re.fullmatch("[0-9]{1,9}", given) else given.lower()


def parse_size(text: str) -> int:
    """KB, MB, GB and TB are powers of 1,000; with an i, or without the B, of 1,024."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*(?:([kmgt])(i?b|i)?|b)?\s*", text.lower())
    if not found:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GiB.")
    number, prefix, suffix = found.groups()
    base = 1000 if suffix == "b" else 1024
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**power)


def size_option(meaning: str, default: str, panel: str | None = None) -> Any:
    return typer.Option(parser=parse_size, metavar="SIZE", help=meaning, show_default=default, rich_help_panel=panel)
