"""A service's later life: started again as it was, and in the care of the system's manager."""

import json
import os
import plistlib
import subprocess
import sys

import httpx
import pytest

from leyden.errors import LeydenError
from leyden.runtimes import services
from leyden.runtimes.managers import Launchd, Systemd
from leyden.runtimes.process import is_alive
from tests.conftest import program
from tests.running import command, invoke, leyden, wait_for

# It starts the unit's own command line, as systemd would, but never a second time.
SYSTEMCTL = """\
import os, pathlib, shlex, signal, subprocess, sys, psutil
words = [word for word in sys.argv[1:] if not word.startswith("--")]
note = pathlib.Path(sys.argv[0] + ".pid")
pid = int(note.read_text()) if note.exists() else 0
running = pid and psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
if words[0] == "enable":
    unit = pathlib.Path(os.environ["XDG_CONFIG_HOME"], "systemd/user", words[1]).read_text()
    start = shlex.split(unit.partition("ExecStart=")[2].partition("\\n")[0])
    note.write_text(str(subprocess.Popen(start, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid))
elif words[0] == "disable" and running:
    os.kill(pid, signal.SIGTERM)
elif words[0] == "is-active":
    sys.exit(not running)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(sys.modules["leyden.cli.connect"], "USUAL_URL", "http://127.0.0.1:9")
    yield tmp_path / "home"
    for service in services.services():
        service.stop()


def succeeds(*arguments, **options):
    result = leyden(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def model_of(name):
    service = services.find(name)
    key = {"x-api-key": service.key_file.read_text().strip()}
    (model,) = httpx.get(f"{service.url}/status", headers=key, trust_env=False).json()["models"]
    return service.url, key, model["id"], model["max_model_len"], model["place"].rpartition(", ")[2]


def test_a_service_comes_back_as_it_was_from_any_folder(llama, tmp_path):
    options = ["--runtime", "leyden", "--port", 0, "--no-guard", "--context", 999, "--threads", 3, "--name", "mine"]
    succeeds("up", llama.name, *options, "--", "--max-queue", 7, cwd=llama.parent)
    first = model_of("mine")
    assert first[2:] == (llama.name, 999, "3 threads")
    assert first[0] in invoke("connect", "openai").stdout
    assert f"{llama.name} at {first[0]}" in invoke("chat", "--name", "mine", "--max-tokens", 2, "Hello").stderr

    assert "mine has stopped" in invoke("down", llama).stdout
    with pytest.raises(LeydenError, match="`leyden up mine` starts it again"):
        invoke("chat", "--name", "mine", "Hello")
    succeeds("up", "mine", cwd=tmp_path)
    (server,) = services.find("mine").members
    assert model_of("mine") == first
    assert server.leader.process().cmdline()[-2:] == ["--max-queue", "7"]

    succeeds("restart", "mine", cwd=tmp_path)
    assert (model_of("mine"), server.leader.process()) == (first, None)
    logs = [invoke("logs", "mine", *["-p"] * age).stdout for age in range(3)]
    assert [(log.count("Serving"), "chatcmpl" in log) for log in logs] == [(1, False), (1, False), (1, True)]

    invoke("down", "mine")
    assert leyden("up", "mine", "--context", 10**9).returncode == 1
    assert services.find("mine").invocation.options["--max-model-len"] == ["--max-model-len=999"]


def test_a_service_of_version_1_opens_but_is_not_restarted_from_a_guess(home):
    old = {"version": 1, "name": "old", "model": "owner/toy", "recipe": "leyden/cpu", "url": "http://127.0.0.1:9"}
    old |= {"key_file": "/key", "routed": False, "started": 1.0, "starter": None, "members": [], "uses": []}
    (home / "services/old").mkdir(parents=True)
    (home / "services/old/service.json").write_text(json.dumps(old | {"contained": False}))
    assert "old has stopped" in invoke("down", "owner/toy").stdout
    with pytest.raises(LeydenError, match="did not note how"):
        invoke("restart", "old")


def test_in_the_foreground_a_crash_is_a_failure_and_leaves_nothing(tmp_path):
    with subprocess.Popen(command("up", "--port", 0, "--foreground"), stdout=subprocess.PIPE, text=True) as keeper:
        assert "all is ready" in keeper.stdout.readline()
        services.find("all").members[0].leader.process().kill()
        assert keeper.wait(30) == 1
    assert services.find("all").state == "stopped"


@pytest.mark.skipif(sys.platform != "linux", reason="it is systemd's")
def test_an_installed_service_is_started_and_stopped_through_its_manager(tmp_path, monkeypatch):
    for name, text in (("systemctl", f"#!{sys.executable}\n{SYSTEMCTL}"), ("loginctl", "#!/bin/sh\nexit 1")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    invoke("up", "--port", 0)
    url = services.find("all").url
    assert "sudo loginctl enable-linger" in invoke("install").stderr
    service = services.find("all")
    assert (service.url, service.state, service.unit.exists()) == (url, "ready", True)
    keeper = service.keeper.process()
    assert keeper.pid == int((tmp_path / "systemctl.pid").read_text())

    invoke("down")
    wait_for(lambda: not is_alive(keeper))
    with pytest.raises(LeydenError, match="leyden uninstall all"):
        invoke("up", "--port", 0)
    invoke("up")
    assert services.find("all").keeper.process()
    invoke("down", "--purge")
    assert (services.services(), service.unit.exists()) == ([], False)


def test_the_managers_files_are_sound_wherever_leyden_lives(tmp_path, monkeypatch):
    awkward = tmp_path / 'a "b" 100%h $HOME\\é'
    monkeypatch.setenv("LEYDEN_HOME", str(awkward))
    unit = tmp_path / "leyden-qwen3.6.service"
    unit.write_text(Systemd("qwen3.6").text())
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    verify = [program("systemd-analyze"), "--user", "verify", unit]
    result = subprocess.run(verify, capture_output=True, text=True, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    dump = subprocess.run(verify, capture_output=True, text=True, env=env | {"SYSTEMD_LOG_LEVEL": "debug"}).stdout
    assert f"Environment: LEYDEN_HOME={awkward}\n" in dump

    job = plistlib.loads(Launchd("qwen3.6").text().encode())
    assert job["ProgramArguments"][-3:] == ["up", "qwen3.6", "--foreground"]
    assert (job["EnvironmentVariables"], job["KeepAlive"]) == ({"LEYDEN_HOME": str(awkward)}, {"SuccessfulExit": False})
