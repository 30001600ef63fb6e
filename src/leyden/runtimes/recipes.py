"""The data in recipes.toml."""

import re
import shlex
import tomllib
from functools import cache
from importlib.resources import files

from pydantic import BaseModel, ConfigDict

Flags = dict[str, list[str]]


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RuntimeSpec(_Data):
    """How a runtime is started. A flag that is None is one that it lacks."""

    version: str | None = None  # of the image, and of the source that the flags were checked against
    program: str | None = None
    entrypoint: str | None = None  # the program inside the image, if it is not on the PATH there
    image: str | None = None
    least_driver: str | None = None
    gguf: bool = False  # it takes nothing else
    either_format: bool = False
    arguments: str
    key_script: str | None = None
    env: dict[str, str] = {}
    context: str
    context_is_shared: bool = False  # among its streams
    concurrency: str
    threads: str | None = None
    tensor_parallel: str | None = None
    nodes: str | None = None
    follower: str = ""
    kv_cache_dtype: dict[str, str]
    speculate: dict[str, str]
    caveats: dict[str, str] = {}  # by drafter
    side_file: str | None = None  # for an MTP in a file of its own
    cpu_experts: str | None = None  # keeps the experts of so many blocks, from the first on, in the host's memory
    memory_share: str | None = None  # the most of a GPU's memory that it takes
    default_share: float = 1
    needs_its_share_free: bool = False
    reserve_gib: float = 0  # of that share, left free for a workspace whose size is unknown
    flags_if_unified: str = ""  # where the GPU shares the host's memory
    allots_state_to_streams: bool = False  # it fails to start unless each of its streams has a recurrent state

    def share_in(self, flags: Flags) -> float:
        return float(flags[self.memory_share][0]) if self.memory_share in flags else self.default_share


class Family(_Data):
    models: list[str] = []
    gguf: str | None = None  # stands for the first of them, with llama.cpp
    drafts: dict[str, str] = {}
    flags: dict[str, str] = {}


class Kind(_Data):
    """Either sign is enough: a config may be out of reach, and a folder may have any name."""

    named: str  # a pattern, sought in the name of the repository, folder or file
    model_types: list[str] = []

    def covers(self, name: str, model_type: object) -> bool:
        return model_type in self.model_types or bool(re.search(self.named, name, re.IGNORECASE))


class Recipe(_Data):
    name: str
    hardware: list[str]
    models: list[str] = []  # pins and kinds; none stands for any that has no family, and * for any at all
    about: str
    source: str
    run: str | None = None  # how this project has run it
    note: str | None = None
    image: str | None = None
    least_driver: str | None = None
    devices: list[str] = []
    env: dict[str, str] = {}
    flags: str = ""
    speculate: str = "off"
    drafters: dict[str, str] = {}  # in place of the runtime's
    flags_with_drafts: str = ""
    listed_device: str | None = None  # a pattern that the local program's --list-devices must show

    @property
    def runtime(self) -> str:
        return self.name.partition("/")[0]

    @property
    def runtime_spec(self) -> RuntimeSpec:
        return recipe_book().runtime[self.runtime]

    @property
    def pinned_image(self) -> str | None:
        return (self.runtime_spec.image if self.image is None else self.image) or None

    @property
    def on_cpu(self) -> bool:
        return self.hardware == ["cpu"]

    def suits(self, pin: str | None, kinds: set[str]) -> bool:
        if not self.models:
            return not family_of(pin).models
        return bool({"*", pin, *kinds} & set(self.models))


class RecipeBook(_Data):
    runtime: dict[str, RuntimeSpec]
    family: dict[str, Family]
    kind: dict[str, Kind]
    recipe: list[Recipe]


@cache
def recipe_book() -> RecipeBook:
    return RecipeBook.model_validate(tomllib.loads((files(__package__) / "recipes.toml").read_text()))


def family_of(pin: str | None) -> Family:
    return next((family for family in recipe_book().family.values() if pin in family.models), Family())


def parse_flags(*texts: str) -> Flags:
    """A later text's flag replaces an earlier one's."""
    flags: Flags = {}
    for text in texts:
        values: list[str] = []
        for word in shlex.split(text):
            if word.startswith("--"):
                values = flags[word] = []
            else:
                values.append(word)
    return flags
