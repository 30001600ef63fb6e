import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # see pytest_runtest_setup
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
SHARED = Path(os.environ.get("LEYDEN_SHARED") or Path(__file__).resolve().parents[2] / "shared")

# test_checked_build.py and test_install.py run kernel tests again on their own builds.
if checked := os.environ.get("LEYDEN_TEST_KERNELS"):
    spec = importlib.util.spec_from_file_location("leyden.backends.cpu._kernels", checked)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def pytest_runtest_setup(item):
    """Where processes share the tests, each keeps to one core: compute threads that spin would waste the other's.

    The kernels' and the engine's tests keep them all, since they must see threads that really run at once.
    """
    if CORES and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        parallel = {"backends", "engine"} & set(item.path.parts[-3:]) or item.path.name == "test_install.py"
        os.sched_setaffinity(0, CORES if parallel else [CORES[int(worker[2:]) % len(CORES)]])


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or unavailable(f"{names[0]} is not installed")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "tools").is_dir():
        unavailable(f"the shared material is not at {SHARED} (set LEYDEN_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def triton():
    """It is published only for Linux."""
    if not importlib.util.find_spec("triton"):
        unavailable("Triton is not installed")


def made_by_shared_tool(size, form):
    @pytest.fixture(scope="session")
    def fixture(shared, tmp_path_factory):
        folder = tmp_path_factory.mktemp(f"{size}-{form}")
        subprocess.run([sys.executable, shared / "tools/make_checkpoint.py", size, form, folder], check=True)
        return folder

    return fixture


tiny_bf16 = made_by_shared_tool("tiny", "bf16")
tiny_nvfp4 = made_by_shared_tool("tiny", "nvfp4")
parrot = made_by_shared_tool("parrot", "bf16")


@pytest.fixture(scope="session")
def smollm():
    from leyden.engine.loading import find_model
    from leyden.errors import CheckpointError

    try:
        return find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    except CheckpointError as error:
        unavailable(str(error))


def toy(name):
    @pytest.fixture(scope="session", name=name)
    def fixture(tmp_path_factory):
        from tests.toys import WRITERS

        return WRITERS[name](tmp_path_factory.mktemp(name))

    return fixture


# A fixture for each architecture, with a very small random checkpoint.
DRAFTING = ["hybrid", "latent_hybrid", "qwen3_5", "qwen3_5_moe"]
ARCHITECTURES = [*DRAFTING, "dense_hybrid", "llama", "qwen2", "qwen3", "qwen3_moe"]
globals().update({f"_{name}": toy(name) for name in ARCHITECTURES})


@pytest.fixture
def browser():
    """Opens a file in headless Chromium. The page may ask for nothing else, and log no error."""
    from playwright.sync_api import sync_playwright

    path, troubles = program("chromium", "chromium-browser", "google-chrome"), []
    with ExitStack() as stack:

        def show(file):  # only now, since Playwright takes the thread's event loop
            chromium = stack.enter_context(stack.enter_context(sync_playwright()).chromium.launch(executable_path=path))
            page = chromium.new_page(viewport={"width": 1200, "height": 900})
            page.on("request", lambda request: request.url.startswith(file.as_uri()) or troubles.append(request.url))
            page.on("console", lambda message: troubles.append(message.text))
            page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
            page.goto(file.as_uri())
            return page

        yield show
    assert troubles == []


@pytest.fixture
def served():
    """Serves an aiohttp application, or runs any other asynchronous context, on another thread."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    with ExitStack() as stack:

        def enter(context):
            value = asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result())
            return value

        yield enter
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
