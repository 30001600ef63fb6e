"""leyden up"""

import re
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli.fit import Context, Drafter, Gpu, KvType, RecipeName, Runtime, Streams, TensorParallel
from leyden.cli.options import MODEL_HELP, Force, Threads, given_options, model_names, service_names
from leyden.cli.terminal import bars, run
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.runtimes.hosting import Deployment
    from leyden.runtimes.services import Service


# What goes with no MODEL: each model is loaded by Leyden's own engine, when a request names it.
_FOR_ALL_MODELS = {
    "--name", "--port", "--host", "--api-key-file", "--max-model-len", "--max-num-seqs", "--speculate",
    "--kv-cache-dtype", "--threads", "--timeout", "--guard", "--dry-run",
}  # fmt: skip


def _models_and_services(incomplete: str) -> list[str]:
    return [*service_names(incomplete), *model_names(incomplete)]


def _option(panel: str, meaning: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=meaning, rich_help_panel=panel, **more)


def _print_plan(deployment: "Deployment", as_compose: bool) -> None:
    from leyden.runtimes.launch import compose

    choice, site = deployment.choice, deployment.site
    members = deployment.members()
    preparations = []
    if choice:
        preparations += [
            f"leyden pull {model.source}" for model in (choice.model, choice.draft) if model and model.source
        ]
    if not site.key_file.exists():
        key = shlex.quote(str(site.key_file))
        preparations.append(f'(umask 077; mkdir -p "$(dirname {key})"; openssl rand -hex 32 > {key})')
    text = compose(site, members) if as_compose else "\n\n".join(member.for_a_shell() for member in members) + "\n"
    for line in preparations:
        print(f"# First: {line}".replace("\n", " "))
    print(text, end="")
    if as_compose and deployment.routed:
        print(f"# Then, on the host: {shlex.join(members[-1].command)}")


def announce(service: "Service", state: str = "ready") -> None:
    if not service.url:
        print(f"{service.name} has started, and follows its head.", flush=True)
        return
    serving = f"as the model {service.model}" if service.model else "with every downloaded model"
    print(f"{service.name} is {state} at {service.url}/v1, {serving}.")
    if service.recipe.startswith("leyden") or service.routed:
        print(f"To chat, open {service.url} in a browser.")
    print(f"Its key is in {service.key_file}.")
    name = service.name
    print(f"`leyden connect CLIENT --name {name}` sets a client up, and `leyden down {name}` stops it.", flush=True)


def start_again(service: "Service", changes: dict[str, list[str]], flags: list[str], foreground: bool) -> None:
    from leyden.runtimes import installation

    assert service.invocation
    if installation.is_installed(service) and not (foreground or changes or flags or service.active):
        announce(installation.start(service))
    else:
        service.invocation.repeat(changes | ({"--foreground": ["--foreground"]} if foreground else {}), flags)


def _to_start_again(argument: str | None, given: dict[str, list[str]], flags: list[str]) -> "Service | None":
    """Where the argument is also the service's model, any option makes it a new start, from the defaults."""
    from leyden.runtimes import services

    service = services.named(argument or services.ALL_MODELS)
    if not (service and service.invocation) or "--name" in given:
        return None
    is_its_model = (argument and services.absolute(argument)) == service.invocation.model
    if argument is None and not is_its_model:
        return None
    return None if is_its_model and (given or flags) else service


def up(
    command: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL|NAME]",
            help=f"{MODEL_HELP} Or a service, to start it as it was.",
            show_default="all that are downloaded",
            autocompletion=_models_and_services,
        ),
    ] = None,
    flags: Annotated[list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="For the runtime itself.")] = None,
    runtime: Runtime = "auto",
    recipe: RecipeName = None,
    name: Annotated[str | None, typer.Option(help="For ps, logs and down.", show_default="the model's")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="There is no TLS: beyond loopback, use a network you trust.")] = "127.0.0.1",
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", show_default="a new key")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="MODEL")] = None,
    context: Context = None,
    max_num_seqs: Streams = None,
    speculate: Drafter = None,
    kv_cache_dtype: KvType = None,
    threads: Threads = None,
    program: Annotated[str | None, typer.Option(metavar="COMMAND", help="Run this, and no container.")] = None,
    image: Annotated[str | None, typer.Option(help="In place of the pinned one.")] = None,
    guard: Annotated[bool, typer.Option(help="Test the server before calling it ready.")] = True,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="For the start.")] = 1800,
    force: Force = False,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, and exit with 1 if a server dies.")] = False,
    replicas: Annotated[int, _option("More than one", "Servers here, behind a router.", min=0, max=64)] = 1,
    worker: Annotated[
        list[str] | None, _option("More than one", "A server elsewhere, with the same key.", metavar="URL")
    ] = None,
    tensor_parallel: TensorParallel = None,
    nodes: Annotated[int, _option("More than one", "Machines that share the model.", min=1, max=1024)] = 1,
    node_rank: Annotated[int, _option("More than one", "This machine's number; 0 is the head.", min=0)] = 0,
    head: Annotated[str | None, _option("More than one", "The head's address.")] = None,
    dry_run: Annotated[bool, _option("Without starting", "Print the commands.", "--dry-run")] = False,
    compose: Annotated[bool, _option("Without starting", "Print a Compose file.", "--compose")] = False,
    gpu: Gpu = None,
) -> None:
    """Download a model, start the runtime that suits this machine, and guard it. It stays up until `down`."""
    from leyden.client.target import base_url
    from leyden.hub.downloaded import full_name
    from leyden.lab.guard.startup import guard_new_server
    from leyden.runtimes import hosting, installation, launch, services
    from leyden.runtimes.choice import choose
    from leyden.runtimes.invocation import Invocation
    from leyden.runtimes.options import HostingOptions
    from leyden.runtimes.process import free_port

    flags = flags or []
    if model and model.startswith("-"):  # only flags were given, of which the first has taken the model's place
        flags = [model, *flags]
        model = None
    given = given_options(command)
    given.pop("--foreground", None)
    if known := _to_start_again(model, given, flags):
        start_again(known, given, flags, foreground)
        return
    if model is None and (misplaced := given.keys() - _FOR_ALL_MODELS):
        raise typer.BadParameter("it needs a MODEL.", param_hint=min(misplaced))
    model = full_name(model) if model and replicas else model or ""  # without replicas, it is the workers' name for it
    dry = dry_run or compose
    workers = [base_url(url) for url in worker or ()]
    for wrong, flag, reason in (
        (gpu and not dry, "--gpu", "it goes with --dry-run; a real start finds the GPU."),
        (program and image, "--image", "it contradicts --program."),
        (not replicas and not workers, "--replicas", "0 needs a --worker."),
        (workers and not api_key_file, "--worker", "it needs --api-key-file, with the key that the workers have."),
        (nodes > 1 and not re.fullmatch(r"[\w.:-]+", head or ""), "--nodes", "it needs --head, with an address."),
        (node_rank >= nodes, "--node-rank", "it must be less than --nodes."),
        (nodes > 1 and (replicas != 1 or workers), "--nodes", "it cannot go with replicas."),
        (
            (tensor_parallel or nodes) % nodes,
            "--tp",
            "it counts the GPUs of all nodes, so it is a multiple of --nodes.",
        ),
    ):
        if wrong:
            raise typer.BadParameter(reason, param_hint=flag)
    launch.check_flags(flags)
    options = HostingOptions(
        model=model,
        runtime=runtime,
        recipe=recipe,
        gpu=gpu,
        context=context,
        concurrency=max_num_seqs,
        speculate=speculate,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel=tensor_parallel,
        nodes=nodes,
        node_rank=node_rank,
        head=head,
        replicas=replicas,
        program=program,
        image=image,
        served_name=served_model_name,
        flags=flags,
        threads=threads,
        force=force,
        dry=dry,
        as_if_installed=compose,
    )
    name = name or (services.name_for(launch.served_name(options)) if model else services.ALL_MODELS)
    earlier = services.read(name)
    if earlier and installation.is_installed(earlier) and not (dry or foreground or earlier.active):
        raise LeydenError(f"{name} is installed; to change it, run `leyden uninstall {name}` first.")
    own_key = services.folder_of(name) / "key"
    key_file = api_key_file.expanduser().absolute() if api_key_file else own_key
    site = launch.Site(name, key_file, "127.0.0.1" if host == "localhost" else host)
    choice = choose(options) if replicas and model else None
    if choice:
        print("\n".join(choice.explanation), file=sys.stderr)
    port = port or free_port()
    # What was left open is settled, so that a later start gives the same server at the same address.
    settled = {
        "--name": name,
        "--port": port,
        "--recipe": choice and choice.recipe.name,
        "--served-model-name": launch.served_name(options),
        "--api-key-file": api_key_file and key_file,
    }
    given |= {flag: [f"{flag}={value}"] for flag, value in settled.items() if value}
    invocation = Invocation.here(services.absolute(model) if model else None, given, flags)
    deployment = hosting.Deployment(options, choice, site, port, workers, invocation, foreground)
    if dry:
        _print_plan(deployment, compose)
        return
    hosting.prepare(deployment, lambda warning: print(f"Warning: {warning}", file=sys.stderr))
    with bars() as progress:
        test = partial(guard_new_server, progress=progress) if guard else None
        service = run(hosting.up(deployment, test, timeout, progress), "Interrupted. Nothing is left running.")
    announce(service, "ready" if guard else "up, unguarded,")
    if foreground:
        with suppress(typer.Exit):  # a signal is how it is meant to end
            run(installation.keep(service), f"{name} has stopped.")
