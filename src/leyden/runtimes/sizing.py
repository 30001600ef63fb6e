"""From a model's name and a user's options to the inputs of `fit`: the device, the runtime and the drafter."""

from leyden.backends import machine
from leyden.backends.gpu import presence
from leyden.errors import CheckpointError, LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture
from leyden.runtimes import devices
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import Demand, fit, require_fit

SEPARATE_DRAFTERS = ("dflash", "dspark")  # with weights of their own


def require_room(model: str, device: str, context: int | None, speculate: str, narrow_kv: bool = False) -> None:
    """For Leyden's own engine, before any weights are downloaded. With `auto`, room on either device will do."""
    presence.require(device)
    reference = Reference.of(model)
    architecture(reference.config)  # refuses a model that the engine does not run
    demand = Demand(context=context, narrow_kv=narrow_kv, mtp=speculate.lower() not in ("off", "0"))
    if device.startswith("cuda:"):  # the driver's numbers need not be CUDA's, so that is left to the engine
        return
    gpu = _usable_gpu() if device in ("auto", "cuda") else None
    if gpu and (device == "cuda" or fit(*reference.described, gpu, demand).fits):
        require_fit(model, *reference.described, gpu, demand)
    elif device != "cuda":
        require_fit(model, *reference.described, devices.cpu(machine.memory_limit()), demand)


def _usable_gpu() -> Device | None:
    """This machine's, if Leyden's engine would try it."""
    return None if presence.why_no_gpu() else devices.local_gpu()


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
    if not gpu:
        gpu = _usable_gpu() if runtime == "leyden" else devices.local_gpu()
    if runtime == "auto" and gpu:
        runtime = "llama.cpp" if model.gguf else "vllm"
    elif runtime == "auto":
        runtime = "llama.cpp" if model.gguf and not _leyden_runs(model) else "leyden"
    if runtime == "leyden":
        if speculate in SEPARATE_DRAFTERS:
            raise LeydenError("Leyden's engine drafts only with the MTP or by look-up.")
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
