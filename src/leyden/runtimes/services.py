"""Servers that outlive the command that started them. Each has a folder with its record, its key and its logs."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import psutil
from pydantic import BaseModel, ValidationError

from leyden.errors import LeydenError
from leyden.files import home, write_whole
from leyden.hub.downloaded import full_name
from leyden.hub.sources import pins
from leyden.runtimes import docker
from leyden.runtimes.invocation import Invocation
from leyden.runtimes.launch import Member
from leyden.runtimes.process import StartError, is_alive

STOP_SECONDS = 70  # Leyden gives open requests 60
KEPT_LOGS = 5  # of each member's earlier starts
ALL_MODELS = "all"  # the usual name of a service that has no one model
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


def folder_of(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise LeydenError(f"{name!r} cannot be a name: it takes up to 63 small letters, digits, dots and dashes.")
    return home() / "services" / name


def name_for(model: str) -> str:
    """Of owner/Model@revision, only the model's own name."""
    bare = model.partition("@")[0].rpartition("/")[2]
    return re.sub(r"[^a-z0-9._]+", "-", bare.lower()).strip("-._")[:63] or "model"


class Pid(BaseModel):
    """A process id is used again, so it goes with the time at which its process began."""

    pid: int
    since_boot: float

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        return cls(pid=process.pid, since_boot=process.create_time() - psutil.boot_time())

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            same_start = abs(self.of(process).since_boot - self.since_boot) < 0.005
            if same_start and is_alive(process):
                return process
        return None


class RunningMember(BaseModel):
    name: str
    url: str | None
    leader: Pid
    children: list[Pid] = []  # some outlive a leader that is killed

    def processes(self) -> list[psutil.Process]:
        found = [process for pid in (self.leader, *self.children) if (process := pid.process())]
        with suppress(psutil.Error):
            found += [child for process in found for child in process.children(recursive=True)]
        return list(dict.fromkeys(found))

    def exit_status(self) -> int:
        """For the process that started it, once it has ended."""
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(self.leader.pid, 0)[1])
        return 1


class Service(BaseModel):
    version: Literal[1] = 1
    name: str
    model: str
    recipe: str
    url: str | None
    key_file: Path
    routed: bool = False
    started: float
    starter: Pid | None = None  # the `up` that is still at work
    members: list[RunningMember] = []
    uses: list[str] = []  # the folders of its models
    contained: bool = False
    invocation: Invocation | None = None
    keeper: Pid | None = None  # the `up --foreground` that stays with it
    unit: Path | None = None  # the file with which the system's manager starts it

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def log(self, member: str, starts_ago: int = 0) -> Path:
        return self.folder / (f"{member}.log.{starts_ago}" if starts_ago else f"{member}.log")

    def rotate_logs(self) -> None:
        for member in {path.name.partition(".log")[0] for path in self.folder.glob("*.log*")} - {"launchd"}:
            self.log(member, KEPT_LOGS).unlink(missing_ok=True)
            for age in reversed(range(KEPT_LOGS)):
                with suppress(FileNotFoundError):
                    self.log(member, age).replace(self.log(member, age + 1))

    @property
    def state(self) -> str:
        alive = [bool(member.leader.process()) for member in self.members]
        if self.starter and self.starter.process():
            return "starting"
        if not any(alive):
            return "died" if self.members else "stopped"
        if self.starter:  # it was killed before the guard had passed
            return "unguarded"
        return "ready" if all(alive) else "degraded"

    @property
    def active(self) -> bool:
        return self.state not in ("stopped", "died")

    def save(self) -> None:
        write_whole(self.folder / "service.json", self.model_dump_json(indent=2) + "\n")

    def spawn(self, member: Member) -> subprocess.Popen[bytes]:
        scratch = self.folder / "tmp"
        scratch.mkdir(exist_ok=True)
        env = os.environ | member.process_env
        if "mktemp" in " ".join(member.command):  # a key script's file is then removed with the service
            env["TMPDIR"] = str(scratch)
        try:
            with self.log(member.name).open("wb") as log:
                process = subprocess.Popen(
                    member.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
                )
        except OSError as error:
            raise StartError(f"{member.command[0]} cannot be started: {error.strerror}.") from None
        self.members.append(RunningMember(name=member.name, url=member.url, leader=Pid.of(psutil.Process(process.pid))))
        self.save()
        return process

    def note_children(self) -> None:
        for member in self.members:
            with suppress(psutil.Error):
                member.children = [Pid.of(p) for p in member.processes() if p.pid != member.leader.pid]

    def stop(self) -> None:
        """Asks the leaders, and ends what is left. It keeps the key and the logs."""
        everything = [process for member in self.members for process in member.processes()]
        leaders = [process for member in self.members if (process := member.leader.process())]
        for processes, number, seconds in (
            (leaders, signal.SIGTERM, STOP_SECONDS),
            (everything, signal.SIGTERM, 5),
            (everything, signal.SIGKILL, 5),
        ):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
            wait_for_the_end_of(processes, seconds)
        if self.contained:
            docker.remove_containers(self.name)
        shutil.rmtree(self.folder / "tmp", ignore_errors=True)
        self.members = []
        self.starter = self.keeper = None


def wait_for_the_end_of(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def read(name: str) -> Service | None:
    path = folder_of(name) / "service.json"
    try:
        return Service.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise LeydenError(f"{path} is damaged, or from a newer Leyden.") from None


def services() -> list[Service]:
    return [service for path in sorted(home().glob("services/*/service.json")) if (service := read(path.parent.name))]


def absolute(model: str) -> str:
    """A folder or a file, as it can be named from anywhere. Any other name stays as it is."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises for an unknown user)
    is_short_name = model in pins() and not (path / "config.json").exists()
    return str(path.absolute()) if os.path.exists(path) and not is_short_name else model  # noqa: PTH110


def named(name: str) -> Service | None:
    return read(name) if _NAME.fullmatch(name) else None


def _of_the_model(model: str) -> list[Service]:
    """Those that are running, or if none is, the others."""
    wanted = absolute(model)

    def has_it(service: Service) -> bool:
        started_with = service.invocation and service.invocation.model
        return wanted in (started_with, service.model, *service.uses[:1])

    found = list(filter(has_it, services()))
    if not found and (whole := full_name(model)) != model:
        return _of_the_model(whole)
    return [service for service in found if service.active] or found


def find(name: str) -> Service:
    """By its own name, or by the model as `up` was given it."""
    found = [service] if (service := named(name)) else _of_the_model(name)
    if len(found) == 1:
        return found[0]
    if found:
        raise LeydenError(f"{name} has several services, so name one: {', '.join(one.name for one in found)}.")
    names = ", ".join(service.name for service in services())
    advice = f"there are {names}" if names else "`leyden up` starts one"
    raise LeydenError(f"There is no service {name}; {advice}.")


@contextmanager
def claiming() -> Iterator[None]:
    """So that two commands cannot take one name."""
    folder = home() / "services"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise LeydenError(f"{home()} cannot be written: {error.strerror}. LEYDEN_HOME moves it.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
