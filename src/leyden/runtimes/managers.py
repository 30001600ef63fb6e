"""The system's service managers, which start a service at boot and after a crash. Both run it as the user."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from leyden.errors import LeydenError
from leyden.files import home
from leyden.runtimes.invocation import LEYDEN
from leyden.runtimes.services import STOP_SECONDS, folder_of

_ELSEWHERE = "Any other supervisor can run `leyden up NAME --foreground`."
_RESTART_SECONDS = 10
_STOP_SECONDS = STOP_SECONDS + 30


class Manager(Protocol):
    path: Path  # of the file that describes the service
    where_it_logs: str

    def text(self) -> str: ...

    def require_present(self) -> None: ...

    def start(self) -> None:
        """Now, and at every boot."""

    def stop(self) -> None:
        """Until `start`, also across a reboot."""

    def is_running(self) -> bool: ...

    def outlive_logins(self) -> str | None:
        """Gives a warning, if it will run only while the user is logged in."""


def manager_of(name: str) -> Manager:
    return Launchd(name) if sys.platform == "darwin" else Systemd(name)


def _command(name: str) -> list[str]:
    return [*LEYDEN, "up", name, "--foreground"]


def _ask(*command: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError:
        raise LeydenError(f"There is no {command[0]} here. {_ELSEWHERE}") from None


def _require(*command: str) -> None:
    if (result := _ask(*command)).returncode:
        raise LeydenError(f"`{shlex.join(command)}` failed: {' '.join(result.stderr.split()).rstrip('.')}.")


def _quoted(word: str) -> str:
    """As systemd.syntax(7) has it. A percent sign would begin a specifier."""
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda special: f"\\x{ord(special[0]):02x}", word)
    return '"' + escaped.replace("%", "%%") + '"'


class Systemd:
    def __init__(self, name: str) -> None:
        self._name = name
        self._unit = f"leyden-{name}.service"
        self.path = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "systemd/user", self._unit).expanduser()
        self.where_it_logs = f"`journalctl --user -u {self._unit}`"

    def text(self) -> str:
        # KillMode lets Leyden stop its servers in order. No start limit is set, as a GPU or Docker may come late.
        return f"""\
[Unit]
Description=Leyden: {self._name}
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={" ".join(map(_quoted, _command(self._name)))}
Environment={_quoted(f"LEYDEN_HOME={home()}")}
Restart=on-failure
RestartSec={_RESTART_SECONDS}
KillMode=mixed
TimeoutStopSec={_STOP_SECONDS}

[Install]
WantedBy=default.target
"""

    def require_present(self) -> None:
        if _ask("systemctl", "--user", "show", "--property=Version").returncode:
            raise LeydenError(f"No systemd runs for this user; log in as that user, not by su or sudo. {_ELSEWHERE}")

    def start(self) -> None:
        _require("systemctl", "--user", "daemon-reload")
        _require("systemctl", "--user", "enable", "--now", self._unit)

    def stop(self) -> None:
        _require("systemctl", "--user", "disable", "--now", self._unit)

    def is_running(self) -> bool:
        return _ask("systemctl", "--user", "is-active", "--quiet", self._unit).returncode == 0

    def outlive_logins(self) -> str | None:
        try:
            _require("loginctl", "--no-ask-password", "enable-linger", str(os.getuid()))
        except LeydenError:
            return f"It runs only while you are logged in, until you run `sudo loginctl enable-linger {os.getuid()}`."
        return None


class Launchd:
    def __init__(self, name: str) -> None:
        self._name = name
        self._label = f"leyden.{name}"
        self._domain = f"gui/{os.getuid()}"
        self._job = f"{self._domain}/{self._label}"
        self.path = Path.home() / "Library/LaunchAgents" / f"{self._label}.plist"
        self.where_it_logs = f"`leyden logs {name}`"

    def text(self) -> str:
        job = {
            "Label": self._label,
            "ProgramArguments": _command(self._name),
            "EnvironmentVariables": {"LEYDEN_HOME": str(home())},
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": _RESTART_SECONDS,
            "ExitTimeOut": _STOP_SECONDS,
            "ProcessType": "Interactive",  # or its CPU and disk would be throttled
            "StandardErrorPath": str(folder_of(self._name) / "launchd.log"),
        }
        return plistlib.dumps(job).decode()

    def require_present(self) -> None:
        if _ask("launchctl", "print", self._domain).returncode:
            raise LeydenError(f"launchd runs agents only for a user who is logged in at the screen. {_ELSEWHERE}")

    def start(self) -> None:
        _ask("launchctl", "bootout", self._job)  # a job that has ended is still loaded
        _require("launchctl", "enable", self._job)
        _require("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        _require("launchctl", "disable", self._job)
        _ask("launchctl", "bootout", self._job)

    def is_running(self) -> bool:
        return bool(re.search(r"^\s*pid = \d+", _ask("launchctl", "print", self._job).stdout, re.MULTILINE))

    def outlive_logins(self) -> str | None:
        return "After a reboot it starts when you log in."
