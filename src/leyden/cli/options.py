"""Arguments that several commands take."""

import re
from typing import Annotated, Any

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A folder, a GGUF, owner/model[:QUANT] on Hugging Face, or a name from `leyden models`."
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


def size_option(meaning: str, default: str) -> Any:
    return typer.Option(parser=parse_size, metavar="SIZE", help=meaning, show_default=default)
