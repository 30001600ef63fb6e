"""Arguments that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or a Hugging Face name.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Compute threads.", show_default="one for each usable core")]
MaxModelLen = Annotated[
    int | None,
    typer.Option(min=2, help="Tokens of prompt and reply together.", show_default="the model's, if memory allows"),
]
