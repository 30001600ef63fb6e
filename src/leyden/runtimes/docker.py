"""The few things that are asked of a Docker engine."""

import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from leyden.errors import LeydenError
from leyden.files import home

LABEL = "leyden.service"  # on every container that is ours


def own_name(service: str) -> str:
    """Users of one machine share its Docker engine, and may choose the same name."""
    owner = hashlib.sha256(f"{os.getuid()} {home()}".encode()).hexdigest()[:6]
    return f"leyden-{service}-{owner}"


def ask(*arguments: str, seconds: float = 60) -> str | None:
    """None if it fails."""
    try:
        result = subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.strip()


@cache
def why_unavailable() -> str | None:
    if not shutil.which("docker"):
        return "Docker is not installed"
    return None if ask("info", "--format", "{{.ServerVersion}}", seconds=15) else "no Docker engine answers this user"


def has_nvidia() -> bool:
    toolkit = any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-ctk")))
    return toolkit or "nvidia" in (ask("info", "--format", "{{json .Runtimes}}") or "")


def has_image(image: str) -> bool:
    return ask("image", "inspect", "--format", "{{.Id}}", image) is not None


def storage() -> Path:
    return Path(ask("info", "--format", "{{.DockerRootDir}}") or "/")


def pull(image: str) -> None:
    if subprocess.run(["docker", "pull", image], stdout=sys.stderr).returncode:
        raise LeydenError(f"The image {image} cannot be pulled; Docker's words are above.")


def remove_containers(service: str) -> None:
    if ids := ask("ps", "--all", "--quiet", "--filter", f"label={LABEL}={own_name(service)}"):
        ask("rm", "--force", *ids.split())
