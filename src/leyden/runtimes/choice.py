"""Which recipe suits a model and this hardware, and why. `up` starts that choice, and `fit` describes it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from leyden.backends import machine
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.hub.manifest import HubError
from leyden.models.drafters.block_config import refuse_as_a_model
from leyden.runtimes import devices
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import LEAST_CONTEXT, shortage, with_remedies
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.plans import Choice, pin_of, plan
from leyden.runtimes.recipes import Recipe, recipe_book
from leyden.runtimes.room import held_to_memory


class NoRoomError(LeydenError):
    """Only memory is lacking."""

    def __init__(self, message: str, choice: Choice, advice: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.choice = choice  # the first that would do with more
        self.advice = list(advice)


def _kinds(model: Reference) -> set[str]:
    name = model.source.repository if model.source else model.destination().name
    config = None if model.gguf else model.outline()[0]
    return {
        label for label, kind in recipe_book().kind.items() if kind.covers(name, config and config.get("model_type"))
    }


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
        typical = {"nvidia": "h100", "amd": "rx-7900-xtx", "apple": "m3-ultra"}
        return recipe, devices.named(typical.get(recipe.hardware[0], recipe.hardware[0]))
    raise LeydenError(f"{recipe.name} needs a GPU, and none was found. For NVIDIA's, `nvidia-smi` must work.")


def _candidates(
    model: Reference, recipes: list[Recipe], gpu: Device | None, options: HostingOptions
) -> list[tuple[Recipe, Device]]:
    """The recipes that suit the model: those for the GPU, and then those for the CPU."""
    if (options.program or options.image) and options.runtime == "auto":
        raise LeydenError("A program or an image needs --runtime or --recipe, to say what it is.")
    places = [gpu] if gpu else []
    if not options.gpu:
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


def _first_that_serves(model: Reference, options: HostingOptions, only_gpu: bool = False) -> Choice:
    """With the reasons against the runtimes before it."""
    gpu = devices.named(options.gpu) if options.gpu else devices.local_gpu()
    recipes = [recipe for recipe in recipe_book().recipe if options.runtime in ("auto", recipe.runtime)]
    reasons = []
    if options.recipe:
        recipe, device = _candidate_named(options.recipe, recipes, gpu, options)
        candidates = [(recipe, device)]
        if not recipe.suits(pin_of(model), _kinds(model)):
            reasons.append(f"{recipe.name} was not written for {model.name}.")
    else:
        candidates = [one for one in _candidates(model, recipes, gpu, options) if not (only_gpu and one[0].on_cpu)]
        reasons.append(f"The GPU is {gpu.name}." if gpu else "No GPU was found.")
    refusals: dict[str, str] = {}  # the first of each runtime, and both of Leyden's
    too_large: list[Choice] = []
    for recipe, device in candidates:
        try:
            choice = held_to_memory(plan(recipe, device, model, options), options)
            if not options.force and not (found := choice.fit).fits:
                too_large.append(choice)
                raise LeydenError(shortage(choice.model.name, found, device, choice.demand))
        except HubError:
            raise
        except LeydenError as error:
            refused = recipe.name if recipe.runtime == "leyden" and not recipe.on_cpu else recipe.runtime
            refusals.setdefault(refused, str(error).rstrip("."))
            continue
        reasons += [f"Not {name}: {why}." for name, why in refusals.items() if name != recipe.runtime]
        return replace(choice, reasons=reasons + choice.reasons)
    listed = "".join(f"\n  {name}: {why}." for name, why in refusals.items())
    message = f"{next(iter(refusals.values()))}." if len(refusals) == 1 else f"No runtime can serve it here.{listed}"
    raise NoRoomError(message, too_large[0]) if too_large else LeydenError(message)


def _on_this_machine(model: Reference, options: HostingOptions) -> Choice:
    """If an option is all that keeps the model off the GPU, the user should hear it, and not quietly get the CPU."""
    choice = _first_that_serves(model, options)
    plain = replace(options, speculate=None, kv_cache_dtype=None, replicas=1)
    if choice.recipe.on_cpu and plain != options and options.runtime != "leyden" and not options.recipe:
        on_gpu = False
        with suppress(LeydenError):
            on_gpu = not _first_that_serves(model, plain).recipe.on_cpu
        if on_gpu:
            return _first_that_serves(model, options, only_gpu=True)
    return choice


def _choose(model: Reference, options: HostingOptions) -> Choice:
    if options.gpu:
        return _first_that_serves(model, replace(options, as_if_installed=True))
    try:
        return _on_this_machine(model, options)
    except (HubError, NoRoomError):
        raise
    except LeydenError:
        if not options.dry or options.as_if_installed:
            raise
        return _on_this_machine(model, replace(options, as_if_installed=True))


def _advice(too_large: Choice, options: HostingOptions) -> list[str]:
    """Options that would each make it fit. Each has been tried."""
    changes: dict[str, dict[str, Any]] = {}
    if (largest := too_large.fit.largest_context or 0) >= LEAST_CONTEXT:
        changes[f"--max-model-len {largest}"] = {"context": largest}
    changes["--speculate off"] = {"speculate": "off"}
    for narrow in too_large.recipe.runtime_spec.kv_cache_dtype:
        changes[f"--kv-cache-dtype {narrow}"] = {"kv_cache_dtype": narrow}
    if options.concurrency:
        changes["--concurrency 1" if options.all_streams_full else "--max-num-seqs 1"] = {"concurrency": 1}
    changes["--replicas 1"] = {"replicas": 1}
    twice = 2 * too_large.demand.devices
    changes[f"--tp {twice}"] = {"tensor_parallel": twice}

    model, accepted = Reference.of(options.model), []
    for words, change in changes.items():
        with suppress(LeydenError):
            _choose(model, replace(options, **change))
            accepted.append(words)
    return accepted


def choose(options: HostingOptions) -> Choice:
    model = Reference.of(options.model)
    if not model.gguf and (config := model.outline()[0]):
        refuse_as_a_model(config)
    try:
        return _choose(model, options)
    except NoRoomError as error:
        advice = _advice(error.choice, options)
        raise NoRoomError(with_remedies(str(error), advice), error.choice, advice) from None
