"""Which recipe suits a model and this hardware, and why."""

import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from leyden.backends import machine
from leyden.backends.gpu import presence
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
from leyden.runtimes.recipes import Family, Flags, Recipe, family_of, parse_flags, recipe_book

_WORKSPACE_ALLOWANCE = 3 << 30  # for another runtime, whose need is unknown


@dataclass(frozen=True)
class HostingOptions:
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
    def explanation(self) -> list[str]:
        """What a user should read before anything is fetched or started."""
        recipe = self.recipe
        how = "in a container" if self.image else "as a local program"
        tried = f"Leyden has run it {recipe.run}" if recipe.run else "Leyden's makers have never started it"
        lines = [
            *self.reasons,
            f"Recipe {recipe.name}, {how}: {recipe.about}.",
            f"Its source is {recipe.source}. {tried}.",
        ]
        if recipe.note:
            lines.append(recipe.note)
        return lines


def pin_of(model: Reference) -> str | None:
    """A pinned model is known by its repository, or a copy of it by its size."""
    if model.source:
        return next((name for name, pin in pins().items() if pin["repository"] == model.source.repository), None)
    weights = model.described[1].weights
    return next((name for name, pin in pins().items() if pin.get("sizes", {}).get("weights") == weights), None)


def _kinds(model: Reference) -> set[str]:
    name = model.source.repository if model.source else model.destination().name
    config = None if model.gguf else model.outline()[0]
    return {
        label for label, kind in recipe_book().kind.items() if kind.covers(name, config and config.get("model_type"))
    }


def _flags_for(recipe: Recipe, option: str, value: str, flags_by_value: dict[str, str]) -> str:
    """The runtime's own flags for the value of one of `leyden up`'s options."""
    if value not in flags_by_value:
        raise LeydenError(f"{recipe.runtime} takes {option} {' or '.join(flags_by_value)}, not {value}")
    return flags_by_value[value]


def _flags(recipe: Recipe, options: HostingOptions, family: Family, speculate: str) -> Flags:
    """The family's, then the recipe's, then the user's."""
    spec = recipe.runtime_spec
    texts = [family.flags.get(recipe.runtime, ""), recipe.flags]
    texts.append(_flags_for(recipe, "--speculate", speculate, spec.speculate | recipe.drafters))
    if options.kv_cache_dtype:
        texts.append(_flags_for(recipe, "--kv-cache-dtype", options.kv_cache_dtype, spec.kv_cache_dtype))
    if (options.tensor_parallel or 1) > 1 or options.nodes > 1:
        if not (spec.tensor_parallel and spec.nodes) or recipe.on_cpu:
            raise LeydenError(f"{recipe.name} cannot spread a model over GPUs or machines")
        if options.nodes > 1:
            texts.append(spec.nodes.format(nodes=options.nodes, rank=options.node_rank, head=options.head))
            texts.append(f"{spec.tensor_parallel} {options.nodes}")
            if options.node_rank:
                texts.append(spec.follower)
    flags = parse_flags(*texts)
    if options.context:
        streams = (options.concurrency or 1) if spec.context_is_shared else 1
        flags[spec.context] = [str(options.context * streams)]
    if options.concurrency:
        flags[spec.concurrency] = [str(options.concurrency)]
    if options.tensor_parallel and spec.tensor_parallel:
        flags[spec.tensor_parallel] = [str(options.tensor_parallel)]
    if recipe.on_cpu and options.replicas > 1 and spec.threads:
        flags[spec.threads] = [str(max(1, machine.default_threads() // options.replicas))]
    return flags


def _users_program(text: str, dry: bool) -> list[str]:
    """A path, which may hold spaces, or a command."""
    first, *rest = [text] if Path(text).expanduser().is_file() else shlex.split(text)
    if found := shutil.which(Path(first).expanduser()):
        return [str(Path(found).absolute()), *rest]
    if dry:
        return [first, *rest]
    raise LeydenError(f"{first} is not a program")


def _launcher(recipe: Recipe, options: HostingOptions) -> tuple[list[str], str | None]:
    """The program, and the image if it runs in one."""
    spec = recipe.runtime_spec
    if not spec.program:
        if options.image:
            raise LeydenError("Leyden runs as a local program, and takes no --image")
        if not (recipe.on_cpu or options.program or options.dry or presence.gpu_extra_installed()):
            raise LeydenError(f"{recipe.name} needs Leyden's extra `gpu`")
        program = shlex.split(options.program) if options.program else [sys.executable, "-m", "leyden"]
        return program, None
    if options.program:
        return _users_program(options.program, options.dry), None
    image = options.image or recipe.pinned_image
    local = None if options.image or options.gpu else shutil.which(spec.program)
    prefers_local = local and recipe.on_cpu
    assumes_docker = options.dry and not local
    if image and not prefers_local and (assumes_docker or not docker.why_unavailable()):
        return [spec.entrypoint or spec.program], image
    if local or options.dry:
        return [local or spec.program], None
    raise LeydenError(f"{spec.program} is not on the PATH" + (f", and {docker.why_unavailable()}" if image else ""))


def _in_runtimes_format(recipe: Recipe, asked: Reference, family: Family) -> Reference:
    """The model itself, or its family's GGUF for a runtime that takes nothing else."""
    spec = recipe.runtime_spec
    if spec.gguf and not asked.gguf:
        if not (family.gguf and asked.source and asked.source.short_name == family.models[0]):
            raise LeydenError(f"{recipe.runtime} needs a GGUF: a file, or a name such as owner/model:Q4_K_M")
        return Reference.of(family.gguf)
    if asked.gguf and not (spec.gguf or spec.either_format):
        raise LeydenError(f"{recipe.runtime} is not given GGUFs")
    return asked


def _draft_bytes(draft: Reference | None, options: HostingOptions) -> int | None:
    """None for one that is not here to be measured."""
    if draft is None:
        return 0
    return draft.described[1].weights if draft.receipt and not options.dry else None


def _demand(
    recipe: Recipe, device: Device, flags: Flags, speculate: str, draft: Reference | None, options: HostingOptions
) -> Demand:
    """What the flags ask of the memory."""

    def number(flag: str | None) -> int | None:
        return int(flags[flag][0]) if flag and flag in flags else None

    spec = recipe.runtime_spec
    values = {value for values in flags.values() for value in values}
    # A runtime whose streams do not share a context queues what it has no room for.
    streams = (number(spec.concurrency) or 1) if spec.context_is_shared else 1
    context = number(spec.context)
    return Demand(
        runtime=recipe.runtime,
        context=context and context // streams,
        concurrency=streams,
        narrow_kv=bool({"fp8", "fp8_e4m3", "int8", "q8_0"} & values),
        narrow_state="float16" in values,
        mtp=speculate in ("mtp", "auto"),
        draft_bytes=_draft_bytes(draft, options),
        devices=number(spec.tensor_parallel) or 1,
        copies=options.replicas if device.unified else 1,
    )


def _require_gpus(recipe: Recipe, device: Device, demand: Demand, options: HostingOptions) -> None:
    needed = max(1, demand.devices // options.nodes)
    if not device.unified:
        needed *= options.replicas
    if device.count and needed > device.count:
        raise LeydenError(f"{recipe.name} would take {needed} GPUs, and this machine has {device.count}")
    if options.replicas > 1 and device.unified and device.vendor == "nvidia" and not recipe.runtime_spec.gguf:
        raise LeydenError(f"each {recipe.runtime} takes most of this GPU's memory, so there can be only one")


def _apply_recipe(recipe: Recipe, device: Device, asked: Reference, options: HostingOptions) -> Choice:
    """Raises with the reason, if the recipe cannot serve this model here."""
    family = family_of(pin_of(asked))
    speculate = recipe.speculate if options.speculate in (None, "auto") else str(options.speculate)
    model = _in_runtimes_format(recipe, asked, family)
    flags = _flags(recipe, options, family, speculate)
    program, image = _launcher(recipe, options)
    draft = None
    if any("{draft}" in value for values in flags.values() for value in values):
        if speculate not in family.drafts:
            raise LeydenError(f"no {speculate} drafter is known for {asked.name}")
        draft = Reference.of(family.drafts[speculate])
    config, sizes = model.outline() if options.dry else model.described
    reasons = []
    if model is not asked:
        reasons.append(f"llama.cpp needs a GGUF, so it gets {family.gguf}: another quantisation, and not pinned.")
        config = config or asked.described[0]
    if recipe.runtime == "leyden" and sizes.weights:
        architecture(model.config)  # raises for one that Leyden lacks
    if speculate == "mtp" and sizes.tensors and not sizes.drafter:
        raise LeydenError(f"{asked.name} has no MTP")
    demand = _demand(recipe, device, flags, speculate, draft, options)
    _require_gpus(recipe, device, demand, options)
    choice = Choice(recipe, device, model, draft, flags, program, image, demand, config, sizes, reasons)
    if not options.force:
        _hold_to_memory(choice)
    return choice


def _hold_to_memory(choice: Choice) -> None:
    """A runtime would take the model's whole context, and each replica of Leyden the whole machine."""
    recipe, flags, demand, config, device = choice.recipe, choice.flags, choice.demand, choice.config, choice.device
    require_fit(choice.model.name, config, choice.sizes, device, demand)
    if recipe.runtime == "leyden" and demand.copies > 1:
        spare = device.memory_bytes - fit(config, choice.sizes, device, choice.least_demand).total_bytes
        flags["--cache-size"] = [f"{spare // (2 * demand.copies) >> 20}MiB"]
    elif recipe.on_cpu or recipe.runtime == "leyden":
        return
    else:
        (share, *_) = flags.get("--gpu-memory-utilization") or flags.get("--mem-fraction-static") or ["0.9"]
        device = replace(device, memory_bytes=int(float(share) * device.memory_bytes) - _WORKSPACE_ALLOWANCE)
    largest = fit(config, choice.sizes, device, demand).largest_context
    text = config.section("text_config") if config and config.get("text_config") else config
    if text and largest and not demand.context and largest < text.get("max_position_embeddings", 0):
        flags[recipe.runtime_spec.context] = [str(largest)]
        choice.reasons.append(f"The context is held to {largest:,} tokens, to fit in memory.")


def _candidate_named(
    name: str, recipes: list[Recipe], gpu: Device | None, options: HostingOptions
) -> tuple[Recipe, Device]:
    recipe = next((recipe for recipe in recipes if name in (recipe.name, recipe.name.partition("/")[2])), None)
    if not recipe:
        raise LeydenError(f"There is no recipe {name}; there are {', '.join(recipe.name for recipe in recipes)}.")
    if recipe.on_cpu:
        return recipe, devices.cpu(machine.memory_limit())
    if gpu:
        return recipe, gpu
    if options.dry:
        return recipe, devices.named("h100" if recipe.hardware == ["nvidia"] else recipe.hardware[0])
    raise LeydenError(f"{recipe.name} needs a GPU, and none was found. For NVIDIA's, `nvidia-smi` must work.")


def _candidates(
    model: Reference, recipes: list[Recipe], gpu: Device | None, options: HostingOptions
) -> list[tuple[Recipe, Device]]:
    """The recipes that suit the model: those for the GPU, and then those for the CPU."""
    if (options.program or options.image) and options.runtime == "auto":
        raise LeydenError("A program or an image needs --runtime or --recipe, to say what it is.")
    # If the GPU's recipes refuse one of these, the user should hear it, and not quietly get the CPU.
    tuned = options.speculate or options.kv_cache_dtype or options.replicas > 1
    only_gpu = options.gpu or (gpu and tuned and options.runtime != "leyden")
    places = [gpu] if gpu else []
    if not only_gpu:
        places.append(devices.cpu(machine.memory_limit()))
    pin, kinds = pin_of(model), _kinds(model)
    suitable = [recipe for recipe in recipes if recipe.suits(pin, kinds)]
    candidates = [(recipe, device) for device in places for recipe in suitable if device.tags & set(recipe.hardware)]
    if not candidates:
        where = gpu.name if gpu else "a CPU"
        raise LeydenError(
            f"No recipe is published for {model.name} with {options.runtime} on {where}; see `leyden recipes`."
        )
    return candidates


def choose(options: HostingOptions) -> Choice:
    """The first candidate that can serve the model, with the reasons against the runtimes before it."""
    model = Reference.of(options.model)
    gpu = devices.named(options.gpu) if options.gpu else devices.local_gpu()
    recipes = [recipe for recipe in recipe_book().recipe if options.runtime in ("auto", recipe.runtime)]
    reasons = []
    if options.recipe:
        recipe, device = _candidate_named(options.recipe, recipes, gpu, options)
        candidates = [(recipe, device)]
        if not recipe.suits(pin_of(model), _kinds(model)):
            reasons.append(f"{recipe.name} was not written for {model.name}.")
    else:
        candidates = _candidates(model, recipes, gpu, options)
        reasons.append(f"The GPU is {gpu.name}." if gpu else "No GPU was found.")
    refusals: dict[str, str] = {}  # the first of each runtime, and both of Leyden's
    for recipe, device in candidates:
        try:
            choice = _apply_recipe(recipe, device, model, options)
        except HubError:
            raise
        except LeydenError as error:
            refused = recipe.name if recipe.runtime == "leyden" and not recipe.on_cpu else recipe.runtime
            refusals.setdefault(refused, str(error).rstrip("."))
            continue
        reasons += [f"Not {name}: {why}." for name, why in refusals.items() if name != recipe.runtime]
        return replace(choice, reasons=reasons + choice.reasons)
    if len(refusals) == 1:
        (why,) = refusals.values()
        raise LeydenError(f"{why}.")
    listed = "".join(f"\n  {name}: {why}." for name, why in refusals.items())
    raise LeydenError(f"No runtime can serve it here.{listed}")
