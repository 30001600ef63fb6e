"""From a model's name and a user's options to the inputs of `fit`: the device, the runtime and the drafter."""

from leyden.backends import machine
from leyden.errors import CheckpointError, LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture
from leyden.runtimes import devices
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import Demand, require_fit

SEPARATE_DRAFTERS = ("dflash", "dspark")  # with weights of their own


def require_room(model: str, context: int | None, speculate: str, narrow_kv: bool = False) -> None:
    """For Leyden's own engine, before any weights are downloaded."""
    reference = Reference.of(model)
    architecture(reference.config)  # refuses a model that the engine does not run
    demand = Demand(context=context, narrow_kv=narrow_kv, mtp=speculate.lower() not in ("off", "0"))
    require_fit(model, *reference.described, devices.cpu(machine.memory_limit()), demand)


def _leyden_runs(model: Reference) -> bool:
    try:
        architecture(model.config)
    except CheckpointError:
        return False
    return True


def runtime_and_gpu(
    model: Reference, runtime: str, gpu: Device | None, speculate: str | None
) -> tuple[str, Device | None]:
    """Settles the runtime `auto`, and finds this machine's GPU if none is given."""
    if not gpu and runtime != "leyden":
        gpu = devices.local_gpu()
    if runtime == "auto" and gpu:
        runtime = "llama.cpp" if model.gguf else "vllm"
    elif runtime == "auto":
        runtime = "llama.cpp" if model.gguf and not _leyden_runs(model) else "leyden"
    if runtime == "leyden":
        if gpu or speculate in SEPARATE_DRAFTERS:
            raise LeydenError("Leyden's engine runs on CPUs only, and drafts with the MTP or by look-up.")
        architecture(model.config)
    return runtime, gpu


def measured_cpu() -> Device:
    """This machine, with the read bandwidth that it has now."""
    from leyden.backends.cpu.metered import MeteredBackend  # here, so that `require_room` loads no kernels

    return devices.cpu(machine.memory_limit(), MeteredBackend(machine.default_threads()).ceilings()["read"])


def drafter_bytes(name: str, model: Reference, speculate: str | None) -> int | None:
    """Of a separate drafter's weights: 0 if there is none, and None if their size is unknown."""
    from leyden.runtimes.choice import pin_of
    from leyden.runtimes.recipes import family_of

    if speculate not in SEPARATE_DRAFTERS:
        return 0
    drafter = family_of(pin_of(model)).drafts.get(speculate)
    if not drafter:
        raise LeydenError(f"No {speculate} drafter is known for {name}.")
    _, sizes = Reference.of(drafter).outline()
    return sizes.weights or None
