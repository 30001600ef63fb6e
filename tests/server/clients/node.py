"""Runs the scripts beside this file, confined: with a fresh home, no variables, and a network of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import program, unavailable

_PACKAGES = Path(sys.prefix) / "node"
# Brings the new network's loopback up (SIOCSIFFLAGS, IFF_UP), starts the server there, and runs the client against it.
_BESIDE_A_SERVER = """
import fcntl, socket, struct, subprocess, sys
from pathlib import Path
from tests.running import server

if sys.argv[1] == "confined":
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 1))
model, home, *client = sys.argv[2:]
with server(model, Path(home) / "log") as api:
    sys.exit(subprocess.run([*client, api.url], env={"HOME": home}, stdin=subprocess.DEVNULL).returncode)
"""


def _installed(script, home):
    if not (_PACKAGES / "node_modules").is_dir():
        unavailable("the JavaScript clients are not installed; scripts/test does that where there is npm")
    if not (home / "node_modules").exists():
        (home / "node_modules").symlink_to(_PACKAGES / "node_modules")
        shutil.copy(_PACKAGES / "package.json", home)
    return [program("node"), shutil.copy(Path(__file__).with_name(script), home)]


def _output_of(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def _own_network():
    """The command that gives one, or nothing where the system does not allow it."""
    command = ["unshare", "--net", "--map-root-user"]
    works = shutil.which("unshare") and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return command if works else []


def run_script(script, home, given=""):
    return _output_of([*_own_network(), *_installed(script, home)], input=given, env={"HOME": str(home)})


def run_beside_a_server(client, model, home):
    """`client` is a script's name or a command. It is given the server's address."""
    client = _installed(client, home) if isinstance(client, str) else client
    confine = _own_network()
    command = [
        *confine,
        sys.executable,
        "-c",
        _BESIDE_A_SERVER,
        "confined" if confine else "open",
        model,
        home,
        *client,
    ]
    return _output_of(command, cwd=Path(__file__).parents[3])
