"""Whether Leyden's own engine has room for a model, before any weights are downloaded."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from leyden.backends import machine
from leyden.backends.gpu import presence
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture, with_rope_scaling
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.runtimes import devices
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import LEAST_CONTEXT, Demand, fit, shortage, with_remedies


def demand_for(context: int | None, speculate: int | str, drafter: str | None, narrow_kv: bool = False) -> Demand:
    """Of the engine's own options."""
    demand = Demand(context=context, narrow_kv=narrow_kv, mtp=speculate not in ("off", 0))
    if drafter is None or not demand.mtp:
        return demand
    reference = Reference.of(drafter)
    config, (_, sizes) = reference.drafter_config, reference.described
    return replace(demand, mtp=speculate == "auto", drafter=config, draft_bytes=sizes.weights)


def require_room(
    model: str,
    device: str,
    demand: Demand,
    flags: Collection[str] = (),
    rope_scaling: dict[str, Any] | None = None,
) -> None:
    """With `auto`, room on either device will do. Advice keeps to `flags`, which are the command's."""
    presence.require(device)
    reference = Reference.of(model)
    config, (_, sizes) = with_rope_scaling(reference.config, rope_scaling), reference.described
    target = architecture(config)  # refuses a model that the engine does not run
    if demand.drafter:
        BlockDrafterConfig.parse(demand.drafter, target)  # and a drafter that does not suit it
    if device.startswith("cuda:"):  # the driver's numbers need not be CUDA's, so that is left to the engine
        return
    gpu = devices.local_gpu() if device in ("auto", "cuda") and not presence.why_no_gpu() else None
    if gpu and (device == "cuda" or fit(config, sizes, gpu, demand).fits):
        require_fit(model, config, sizes, gpu, demand, flags)
    elif device != "cuda":
        require_fit(model, config, sizes, devices.cpu(machine.memory_limit()), demand, flags)


def require_fit(
    name: str, config: Config | None, sizes: Sizes, device: Device, demand: Demand, flags: Collection[str]
) -> None:
    found = fit(config, sizes, device, demand)
    if found.fits:
        return
    context = max(found.largest_context or 0, LEAST_CONTEXT)
    changes = {
        f"--max-model-len {context}": replace(demand, context=min(context, found.context or context)),
        "--speculate off": replace(demand, mtp=False, drafter=None, draft_bytes=0),
        "--kv-cache-dtype int8": replace(demand, narrow_kv=True),
    }
    offered = [words for words in changes if words.split()[0] in flags]
    remedies = [words for words in offered if fit(config, sizes, device, changes[words]).fits]
    raise LeydenError(with_remedies(shortage(name, found, device, demand), remedies))
