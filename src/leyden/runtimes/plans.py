"""One recipe, applied to a model and a device: the files, the flags, and what they ask of the memory."""

from dataclasses import dataclass, field, replace

from leyden.backends import machine
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.hub.sources import pins
from leyden.models import architecture
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import Demand, Fit, fit
from leyden.runtimes.launchers import launcher
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.recipes import Family, Flags, Recipe, family_of, parse_flags


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    device: Device
    model: Reference
    draft: Reference | None
    flags: Flags  # {model}, {draft} and {side_file} are still to be filled in
    program: list[str]
    image: str | None
    demand: Demand
    config: Config | None
    sizes: Sizes
    reasons: list[str] = field(default_factory=list)

    @property
    def fit(self) -> Fit:
        return fit(self.config, self.sizes, self.device, self.demand)

    def with_flag(self, flag: str, value: object, reason: str | None = None) -> "Choice":
        reasons = [*self.reasons, reason] if reason else self.reasons
        return replace(self, flags=self.flags | {flag: [str(value)]}, reasons=reasons)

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


def _flags_for(recipe: Recipe, option: str, value: str, flags_by_value: dict[str, str]) -> str:
    """The runtime's own flags for the value of one of `leyden up`'s options."""
    if value not in flags_by_value:
        raise LeydenError(f"{recipe.runtime} takes {option} {' or '.join(flags_by_value)}, not {value}")
    return flags_by_value[value]


def _flags(recipe: Recipe, device: Device, options: HostingOptions, family: Family, speculate: str) -> Flags:
    """The family's, then the recipe's, then the user's."""
    spec = recipe.runtime_spec
    texts = [spec.flags_if_unified] if device.unified and not recipe.on_cpu else []
    texts += [family.flags.get(recipe.runtime, ""), recipe.flags]
    if speculate != "off":
        texts.append(recipe.flags_with_drafts)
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
    if options.threads:
        if not spec.threads:
            raise LeydenError(f"{recipe.runtime} has no flag for --threads")
        flags[spec.threads] = [str(options.threads)]
    elif recipe.on_cpu and options.replicas > 1 and spec.threads:
        flags[spec.threads] = [str(max(1, machine.default_threads() // options.replicas))]
    return flags


def _in_runtimes_format(recipe: Recipe, asked: Reference, family: Family) -> Reference:
    """The model itself, or its family's GGUF for a runtime that takes nothing else."""
    spec = recipe.runtime_spec
    if spec.gguf and not asked.gguf:
        if not (family.gguf and asked.source and asked.source.short_name == family.models[0]):
            raise LeydenError(f"{recipe.runtime} needs a GGUF: a file, or a name such as owner/model:Q4_K_M")
        return Reference.of(family.gguf)
    if spec.gguf and asked.in_ollamas_dialect():
        raise LeydenError(f"{recipe.runtime} does not read this file of Ollama's converter")
    if asked.gguf and not (spec.gguf or spec.either_format):
        raise LeydenError(f"{recipe.runtime} is not given GGUFs")
    return asked


def _draft_bytes(draft: Reference | None) -> int | None:
    """None if the hub cannot be asked."""
    return 0 if draft is None else draft.outline()[1].weights or None


def _reserve_bytes(recipe: Recipe, device: Device, flags: Flags) -> int:
    """On each device: what the runtime may not take, and an allowance for its workspace."""
    spec = recipe.runtime_spec
    if recipe.on_cpu:
        return 0
    workspace = min(spec.reserve_gib * 2**30, device.memory_bytes / 4)  # a small card gets small models
    return int((1 - spec.share_in(flags)) * device.memory_bytes + workspace)


def _demand(
    recipe: Recipe, device: Device, flags: Flags, speculate: str, draft: Reference | None, options: HostingOptions
) -> Demand:
    """What the flags ask of the memory."""

    def number(flag: str | None) -> int | None:
        return int(flags[flag][0]) if flag and flag in flags else None

    spec = recipe.runtime_spec
    values = {value for values in flags.values() for value in values}
    # A runtime whose streams do not share a context queues what it has no room for.
    streams = (number(spec.concurrency) or 1) if spec.context_is_shared or options.all_streams_full else 1
    context = number(spec.context)
    own_drafter = draft.outline()[0] if draft and recipe.runtime == "leyden" else None
    return Demand(
        runtime=recipe.runtime,
        context=context // streams if context and spec.context_is_shared else context,
        concurrency=streams,
        narrow_kv=bool({"fp8", "fp8_e4m3", "int8", "q8_0"} & values),
        narrow_state="float16" in values,
        mtp=speculate in ("mtp", "auto") or own_drafter is not None,
        draft_bytes=_draft_bytes(draft),
        drafter=own_drafter,
        devices=number(spec.tensor_parallel) or 1,
        copies=options.replicas if device.unified else 1,
        reserve_bytes=_reserve_bytes(recipe, device, flags),
    )


def _require_gpus(recipe: Recipe, device: Device, demand: Demand, options: HostingOptions) -> None:
    needed = max(1, demand.devices // options.nodes)
    if not device.unified:
        needed *= options.replicas
    count = device.count or (1 if device.unified else None)
    if count and needed > count:
        raise LeydenError(f"{recipe.name} would take {needed} GPUs, and this machine has {count}")
    if options.replicas > 1 and device.vendor == "amd" and not device.unified:
        raise LeydenError(f"{recipe.name} cannot give each replica a GPU of its own")
    if options.replicas > 1 and device.unified and device.vendor == "nvidia" and not recipe.runtime_spec.gguf:
        raise LeydenError(f"each {recipe.runtime} takes most of this GPU's memory, so there can be only one")


def plan(recipe: Recipe, device: Device, asked: Reference, options: HostingOptions) -> Choice:
    """Raises with the reason, if the recipe could not serve this model here with any amount of memory."""
    spec, family = recipe.runtime_spec, family_of(pin_of(asked))
    speculate = recipe.speculate if options.speculate in (None, "auto") else str(options.speculate)
    model = _in_runtimes_format(recipe, asked, family)
    flags = _flags(recipe, device, options, family, speculate)
    program, image = launcher(recipe, options)
    draft = None
    if any("{draft}" in value for values in flags.values() for value in values):
        if speculate not in family.drafts:
            raise LeydenError(f"no {speculate} drafter is known for {asked.name}")
        draft = Reference.of(family.drafts[speculate])
    config, sizes = model.outline() if options.dry else model.described
    reasons = [spec.caveats[speculate]] if speculate in spec.caveats else []
    if model is not asked:
        reasons.append(f"llama.cpp needs a GGUF, so it gets {family.gguf}, which is another quantisation.")
    if recipe.runtime == "leyden" and sizes.weights:
        architecture(model.config)  # raises for one that Leyden lacks
    if speculate == "mtp" and sizes.tensors and not sizes.drafter:
        if options.speculate == "mtp":
            raise LeydenError(f"{asked.name} has no MTP")
        return plan(recipe, device, asked, replace(options, speculate="off"))
    if speculate == "mtp" and spec.side_file and model.side_file():
        flags[spec.side_file] = ["{side_file}"]
    demand = _demand(recipe, device, flags, speculate, draft, options)
    _require_gpus(recipe, device, demand, options)
    return Choice(recipe, device, model, draft, flags, program, image, demand, config, sizes, reasons)
