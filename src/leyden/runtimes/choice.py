"""Which recipe suits a model and this hardware, and why."""

import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from leyden.backends import machine
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.hub.manifest import HubError
from leyden.hub.sources import pins
from leyden.models import architecture
from leyden.runtimes import devices, docker
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import Demand, fit, require_fit
from leyden.runtimes.recipes import Flags, Recipe, book, family_of, parse_flags

_WORKSPACE_ALLOWANCE = 3 << 30  # for another runtime, whose need is unknown


@dataclass(frozen=True)
class Wishes:
    """What the user has asked for. None leaves it to the recipe."""

    model: str
    runtime: str = "auto"
    recipe: str | None = None
    gpu: str | None = None  # plan for this one, and not for what is here
    context: int | None = None
    concurrency: int | None = None
    speculate: str | None = None
    kv_cache_dtype: str | None = None
    tensor_parallel: int | None = None
    nodes: int = 1
    node_rank: int = 0
    head: str | None = None
    replicas: int = 1
    program: str | None = None
    image: str | None = None
    served_name: str | None = None
    flags: list[str] = field(default_factory=list)
    force: bool = False
    dry: bool = False  # nothing need be installed


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    device: Device
    model: Reference
    draft: Reference | None
    flags: Flags  # {model} and {draft} are still to be filled in
    program: list[str]
    image: str | None
    demand: Demand
    config: Config | None
    sizes: Sizes
    reasons: list[str] = field(default_factory=list)

    @property
    def least_demand(self) -> Demand:
        return replace(self.demand, context=self.demand.context or 1)

    @property
    def account(self) -> list[str]:
        """What a user should read before anything is fetched or started."""
        recipe, how = self.recipe, "in a container" if self.image else "as a local program"
        tried = f"Leyden has run it {recipe.run}" if recipe.run else "Leyden's makers have never started it"
        lines = [f"Recipe {recipe.name}, {how}: {recipe.about}.", f"Its source is {recipe.source}. {tried}."]
        return [*self.reasons, *lines, *filter(None, [recipe.note])]


def pin_of(model: Reference) -> str | None:
    """A pinned model is known by its repository, or a copy of it by its size."""
    if model.source:
        return next((name for name, pin in pins().items() if pin["repository"] == model.source.repository), None)
    weights = model.described[1].weights
    return next((name for name, pin in pins().items() if pin.get("sizes", {}).get("weights") == weights), None)


def _kinds(model: Reference) -> set[str]:
    name = model.source.repository if model.source else model.destination().name
    config = None if model.gguf else model.outline()[0]
    return {label for label, kind in book().kind.items() if kind.covers(name, config and config.get("model_type"))}


def _option(recipe: Recipe, options: dict[str, str], value: str, flag: str) -> str:
    if value not in options:
        raise LeydenError(f"{recipe.runtime} takes {flag} {' or '.join(options)}, not {value}")
    return options[value]


def _flags(recipe: Recipe, wishes: Wishes, pin: str | None, speculate: str) -> Flags:
    engine = recipe.engine
    texts = [family_of(pin).flags.get(recipe.runtime, ""), recipe.flags]
    texts.append(_option(recipe, engine.speculate | recipe.drafters, speculate, "--speculate"))
    if wishes.kv_cache_dtype:
        texts.append(_option(recipe, engine.kv_cache_dtype, wishes.kv_cache_dtype, "--kv-cache-dtype"))
    if (wishes.tensor_parallel or 1) > 1 or wishes.nodes > 1:
        if not (engine.tensor_parallel and engine.nodes) or recipe.on_cpu:
            raise LeydenError(f"{recipe.name} cannot spread a model over GPUs or machines")
        if wishes.nodes > 1:
            texts.append(engine.nodes.format(nodes=wishes.nodes, rank=wishes.node_rank, head=wishes.head))
            texts += [f"{engine.tensor_parallel} {wishes.nodes}", engine.follower if wishes.node_rank else ""]
    flags = parse_flags(*texts)
    streams = (wishes.concurrency or 1) if engine.context_is_shared else 1
    threads = max(1, machine.default_threads() // wishes.replicas) if recipe.on_cpu and wishes.replicas > 1 else None
    for flag, value in (
        (engine.context, wishes.context and wishes.context * streams),
        (engine.concurrency, wishes.concurrency),
        (engine.tensor_parallel, wishes.tensor_parallel),
        (engine.threads, threads),
    ):
        flags |= {flag: [str(value)]} if flag and value else {}
    return flags


def _launcher(recipe: Recipe, wishes: Wishes) -> tuple[list[str], str | None]:
    """The program, and the image if it runs in one."""
    engine, image = recipe.engine, wishes.image or recipe.pinned_image
    if not engine.program:
        if wishes.image:
            raise LeydenError("Leyden runs as a local program, and takes no --image")
        return shlex.split(wishes.program) if wishes.program else [sys.executable, "-m", "leyden"], None
    if wishes.program:
        first, *rest = [wishes.program] if Path(wishes.program).expanduser().is_file() else shlex.split(wishes.program)
        if not ((found := shutil.which(Path(first).expanduser())) or wishes.dry):
            raise LeydenError(f"{first} is not a program")
        return [str(Path(found).absolute()) if found else first, *rest], None
    local = None if wishes.image or wishes.gpu else shutil.which(engine.program)
    if image and not (local and recipe.on_cpu) and ((wishes.dry and not local) or not docker.trouble()):
        return [engine.entrypoint or engine.program], image
    if local or wishes.dry:
        return [local or engine.program], None
    raise LeydenError(f"{engine.program} is not on the PATH" + (f", and {docker.trouble()}" if image else ""))


def _draft_bytes(draft: Reference | None, wishes: Wishes) -> int | None:
    return 0 if draft is None else draft.described[1].weights if draft.receipt and not wishes.dry else None


def _prepare(recipe: Recipe, device: Device, asked: Reference, wishes: Wishes) -> Choice:
    pin, engine, model = pin_of(asked), recipe.engine, asked
    family, speculate = (
        family_of(pin),
        recipe.speculate if wishes.speculate in (None, "auto") else str(wishes.speculate),
    )
    remarks = []
    if engine.gguf and not asked.gguf:
        if not (family.gguf and asked.source and asked.source.short_name == family.models[0]):
            raise LeydenError(f"{recipe.runtime} needs a GGUF: a file, or a name such as owner/model:Q4_K_M")
        model = Reference.of(family.gguf)
        remarks.append(f"llama.cpp needs a GGUF, so it gets {family.gguf}: another quantisation, and not pinned.")
    elif asked.gguf and not (engine.gguf or engine.either_format):
        raise LeydenError(f"{recipe.runtime} is not given GGUFs")
    flags, (program, image) = _flags(recipe, wishes, pin, speculate), _launcher(recipe, wishes)
    drafted = any("{draft}" in word for words in flags.values() for word in words)
    if drafted and speculate not in family.drafts:
        raise LeydenError(f"no {speculate} drafter is known for {asked.name}")
    draft = Reference.of(family.drafts[speculate]) if drafted else None
    config, sizes = model.outline() if wishes.dry else model.described
    config = config or (asked.described[0] if model is not asked else None)
    if recipe.runtime == "leyden" and sizes.weights:
        architecture(model.config)
    if speculate == "mtp" and sizes.tensors and not sizes.drafter:
        raise LeydenError(f"{asked.name} has no MTP")

    def number(flag: str | None) -> int | None:
        return int(flags[flag][0]) if flag in flags and flag else None

    words, streams = [word for values in flags.values() for word in values], number(engine.concurrency) or 1
    context = number(engine.context)
    demand = Demand(
        runtime=recipe.runtime,
        context=context and context // (streams if engine.context_is_shared else 1),
        concurrency=streams if engine.context_is_shared else 1,  # the others queue what they have no room for
        narrow_kv=bool({"fp8", "fp8_e4m3", "int8", "q8_0"} & set(words)),
        narrow_state="float16" in words,
        mtp=speculate in ("mtp", "auto"),
        draft_bytes=_draft_bytes(draft, wishes),
        devices=number(engine.tensor_parallel) or 1,
        copies=wishes.replicas if device.unified else 1,
    )
    needed = max(1, demand.devices // wishes.nodes) * (1 if device.unified else wishes.replicas)
    if device.count and needed > device.count:
        raise LeydenError(f"{recipe.name} would take {needed} GPUs, and this machine has {device.count}")
    choice = Choice(recipe, device, model, draft, flags, program, image, demand, config, sizes, remarks)
    if wishes.replicas > 1 and device.unified and device.vendor == "nvidia" and not engine.gguf:
        raise LeydenError(f"each {recipe.runtime} takes most of this GPU's memory, so there can be only one")
    if not wishes.force:
        _hold_to_memory(choice)
    return choice


def _hold_to_memory(choice: Choice) -> None:
    """A runtime would take the model's whole context, and each replica of Leyden the whole machine."""
    recipe, flags, demand, config, device = choice.recipe, choice.flags, choice.demand, choice.config, choice.device
    require_fit(choice.model.name, config, choice.sizes, device, demand)
    if recipe.runtime == "leyden" and demand.copies > 1:
        spare = device.memory_bytes - fit(config, choice.sizes, device, choice.least_demand).total_bytes
        flags["--cache-size"] = [f"{spare // (2 * demand.copies) >> 20}MiB"]
    elif recipe.on_cpu:
        return
    else:
        share = float((flags.get("--gpu-memory-utilization") or flags.get("--mem-fraction-static") or ["0.9"])[0])
        device = replace(device, memory_bytes=int(share * device.memory_bytes) - _WORKSPACE_ALLOWANCE)
    largest = fit(config, choice.sizes, device, demand).largest_context
    text = config.section("text_config") if config and config.get("text_config") else config
    if text and largest and not demand.context and largest < text.get("max_position_embeddings", 0):
        flags[recipe.engine.context] = [str(largest)]
        choice.reasons.append(f"The context is held to {largest:,} tokens, to fit in memory.")


def choose(wishes: Wishes) -> Choice:
    model, host = Reference.of(wishes.model), devices.cpu(machine.memory_limit())
    gpu = devices.named(wishes.gpu) if wishes.gpu else devices.local_gpu()
    recipes = [recipe for recipe in book().recipe if wishes.runtime in ("auto", recipe.runtime)]
    if wishes.recipe:
        named = [recipe for recipe in recipes if wishes.recipe in (recipe.name, recipe.name.partition("/")[2])]
        if not named:
            raise LeydenError(f"There is no recipe {wishes.recipe}; there are {', '.join(r.name for r in recipes)}.")
        recipe = named[0]
        if not (gpu or recipe.on_cpu):
            if not wishes.dry:
                raise LeydenError(
                    f"{recipe.name} needs a GPU, and none was found. For NVIDIA's, `nvidia-smi` must work."
                )
            gpu = devices.named("h100" if recipe.hardware == ["nvidia"] else recipe.hardware[0])
        candidates, reasons = [(recipe, host if recipe.on_cpu or not gpu else gpu)], []
        reasons += (
            [] if recipe.suits(pin_of(model), _kinds(model)) else [f"{recipe.name} was not written for {model.name}."]
        )
    else:
        if (wishes.program or wishes.image) and wishes.runtime == "auto":
            raise LeydenError("A program or an image needs --runtime or --recipe, to say what it is.")
        tuned = (
            wishes.speculate or wishes.kv_cache_dtype or wishes.replicas > 1
        )  # then a refusal is not a reason for the CPU
        only_gpu = wishes.gpu or (gpu and tuned and wishes.runtime != "leyden")
        places = [device for device in (gpu, None if only_gpu else host) if device]
        pin, kinds = pin_of(model), _kinds(model)
        candidates = [(r, d) for d in places for r in recipes if d.tags & set(r.hardware) and r.suits(pin, kinds)]
        reasons = [f"The GPU is {gpu.name}." if gpu else "No GPU was found."]
        if not candidates:
            where = gpu.name if gpu else "a CPU"
            raise LeydenError(
                f"No recipe is published for {model.name} with {wishes.runtime} on {where}; see `leyden recipes`."
            )
    refusals: dict[str, str] = {}
    for recipe, device in candidates:
        try:
            choice = _prepare(recipe, device, model, wishes)
        except LeydenError as error:
            if isinstance(error, HubError):
                raise
            refusals.setdefault(recipe.runtime, str(error).rstrip("."))
            continue
        reasons += [f"Not {name}: {why}." for name, why in refusals.items() if name != recipe.runtime]
        choice.reasons[:0] = reasons
        return choice
    if len(refusals) == 1:
        raise LeydenError(f"{next(iter(refusals.values()))}.")
    listed = "".join(f"\n  {name}: {why}." for name, why in refusals.items())
    raise LeydenError(f"No runtime can serve it here.{listed}")
