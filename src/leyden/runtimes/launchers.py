"""What would start a recipe on this machine: a local program, or an image."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from leyden.backends.gpu import presence
from leyden.errors import LeydenError
from leyden.runtimes import docker
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.recipes import Recipe

_LISTING_SECONDS = 60  # Metal compiles its kernels first


def _users_program(text: str, dry: bool) -> list[str]:
    """A path, which may hold spaces, or a command."""
    first, *rest = [text] if Path(text).expanduser().is_file() else shlex.split(text)
    if found := shutil.which(Path(first).expanduser()):
        return [str(Path(found).absolute()), *rest]
    if dry:
        return [first, *rest]
    raise LeydenError(f"{first} is not a program")


def _lists_device(program: str, pattern: str) -> bool:
    try:
        listing = subprocess.run([program, "--list-devices"], capture_output=True, timeout=_LISTING_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return bool(re.search(pattern.encode(), listing.stdout))


def launcher(recipe: Recipe, options: HostingOptions) -> tuple[list[str], str | None]:
    """The program, and the image if it runs in one."""
    spec = recipe.runtime_spec
    if not spec.program:
        if options.image:
            raise LeydenError("Leyden runs as a local program, and takes no --image")
        if not (recipe.on_cpu or options.program or options.as_if_installed or presence.gpu_extra_installed()):
            raise LeydenError(f"{recipe.name} needs Leyden's extra `gpu`")
        program = shlex.split(options.program) if options.program else [sys.executable, "-m", "leyden"]
        return program, None
    if options.program:
        return _users_program(options.program, options.dry), None
    image = options.image or recipe.pinned_image
    local = None if options.image or options.gpu else shutil.which(spec.program)
    if local and recipe.listed_device and not _lists_device(local, recipe.listed_device):
        raise LeydenError(f"{local} is not built for this GPU")
    prefers_local = local and recipe.on_cpu
    assumes_docker = options.as_if_installed and not local
    if image and not prefers_local and (assumes_docker or not docker.why_unavailable()):
        return [spec.entrypoint or spec.program], image
    if local or options.as_if_installed:
        return [local or spec.program], None
    raise LeydenError(f"{spec.program} is not on the PATH" + (f", and {docker.why_unavailable()}" if image else ""))
