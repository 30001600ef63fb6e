"""Making a plan fit its device's memory, in whatever the user has left open."""

import re
from dataclasses import replace

from leyden.runtimes.fit import LEAST_CONTEXT, fit, gib, model_context
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.plans import Choice

_MOST_STREAMS = 256
_STREAMS_OF_AN_UNKNOWN_HYBRID = 32
_RECURRENT_SETTING = re.compile("mamba|ssm_|linear_(attn|conv|num)|state_size|conv_L_cache")


def _with_context(choice: Choice, context: int) -> Choice:
    spec = choice.recipe.runtime_spec
    in_all = context * choice.demand.concurrency if spec.context_is_shared else context
    return replace(choice.with_flag(spec.context, in_all), demand=replace(choice.demand, context=context))


def _within_the_models_context(choice: Choice) -> Choice:
    """A recipe for any model names a context that some do not have."""
    most = model_context(choice.config)
    return _with_context(choice, most) if most and (choice.demand.context or 0) > most else choice


def _with_experts_on_the_cpu(choice: Choice) -> Choice:
    """As few blocks' as will do, or else all."""
    flag, experts = choice.recipe.runtime_spec.cpu_experts, choice.sizes.experts
    if not (flag and experts) or choice.device.unified or choice.fit.fits:
        return choice
    for blocks in (block + 1 for block, size in enumerate(experts) if size):
        split = replace(choice, demand=replace(choice.demand, cpu_blocks=blocks))
        if split.fit.fits:
            break
    moved, every = sum(map(bool, experts[:blocks])), sum(map(bool, experts))
    size = gib(sum(experts[:blocks]))
    reason = f"Of its {every} layers of experts, {moved} run on the CPU, from {size} of the host's memory."
    return split.with_flag(flag, blocks, reason)


def _with_a_context_that_fits(choice: Choice) -> Choice:
    """Left alone, another runtime would take the model's whole context, and Leyden's engine as much as fits."""
    largest = choice.fit.largest_context or 0
    wanted = choice.demand.context or model_context(choice.config) or 0
    if choice.recipe.runtime == "leyden" or not LEAST_CONTEXT <= largest < wanted:
        return choice
    if choice.recipe.on_cpu:  # other programs need memory too
        largest = max(LEAST_CONTEXT, largest // 2)
    held = _with_context(choice, largest)
    return replace(held, reasons=[*held.reasons, f"The context is held to {largest:,} tokens, to fit in memory."])


def _with_streams_that_have_state(choice: Choice) -> Choice:
    """vLLM dies after loading if it has more streams than blocks of state, and by default it has 256 or 1,024."""
    spec, config = choice.recipe.runtime_spec, choice.config
    if not spec.allots_state_to_streams or spec.concurrency in choice.flags:
        return choice
    one = fit(config, choice.sizes, choice.device, replace(choice.demand, context=1, concurrency=1))
    if one.recurrent_bytes:
        free = one.memory_bytes - one.reserve_bytes - one.total_bytes
        return choice.with_flag(spec.concurrency, min(_MOST_STREAMS, max(1, free // one.recurrent_bytes)))
    if one.recurrent_bytes is None and (config is None or _RECURRENT_SETTING.search(str(config.values()))):
        return choice.with_flag(spec.concurrency, _STREAMS_OF_AN_UNKNOWN_HYBRID)
    return choice


def _with_a_share_of_cache(choice: Choice) -> Choice:
    """Each replica of Leyden would take the whole machine for its own."""
    copies = choice.demand.copies
    if choice.recipe.runtime != "leyden" or copies == 1:
        return choice
    least = fit(choice.config, choice.sizes, choice.device, choice.least_demand)
    spare = max(0, least.memory_bytes - least.total_bytes)
    return choice.with_flag("--cache-size", f"{spare // (2 * copies) >> 20}MiB")


def held_to_memory(choice: Choice, options: HostingOptions) -> Choice:
    """The result may still not fit."""
    if not options.context:
        choice = _within_the_models_context(choice)
    choice = _with_experts_on_the_cpu(choice)
    if not options.context:
        choice = _with_a_context_that_fits(choice)
    return _with_a_share_of_cache(_with_streams_that_have_state(choice))
