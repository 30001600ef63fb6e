"""`--cache-dir` on a busy server, on a disk that fails, and in a folder that is shared."""

from tests.running import engine_of, server, wait_for
from tests.server.faults.calls import complete, streaming

ASK = {"prompt": "word " * 200, "logprobs": 0}


def has_the_prompt(folder):
    """Its snapshot lies one token before its end."""
    return any(folder.glob("999-*.state"))


def test_a_server_that_is_never_idle_saves_state_that_survives_kill_9(hybrid, tmp_path):
    folder = tmp_path / "state"
    with (
        server(hybrid, tmp_path / "log", "--cache-dir", folder) as api,
        streaming(api, prompt="a", max_tokens=8000, ignore_eos=True) as stream,
    ):
        assert stream.goes_on()
        cold = complete(api, **ASK)
        wait_for(lambda: has_the_prompt(folder) or stream.ended)
        assert stream.goes_on()
        engine_of(api).kill()
        api.process.kill()
    with server(hybrid, tmp_path / "log", "--cache-dir", folder) as api:
        warm = complete(api, **ASK)
    assert warm["timings"]["cached_tokens"] == 999
    assert warm["choices"] == cold["choices"]


def test_a_write_that_failed_is_tried_again_without_another_request(hybrid, tmp_path):
    folder = tmp_path / "state"
    with server(hybrid, tmp_path / "log", "--cache-dir", folder) as api:
        folder.rmdir()
        folder.touch()  # unlike a folder's mode, this stops root too
        complete(api, **ASK)
        wait_for(lambda: "cannot be saved" in api.log.read_text())
        folder.unlink()
        assert wait_for(lambda: has_the_prompt(folder), seconds=30)


def test_two_servers_keep_one_folder_to_its_limit(hybrid, tmp_path):
    folder = tmp_path / "state"
    limit = 1 << 20
    flags = ["--cache-dir", folder, "--cache-dir-size", "1MiB"]
    with server(hybrid, tmp_path / "log", *flags) as first, server(hybrid, tmp_path / "log2", *flags) as second:
        for number, api in enumerate([first, second] * 8):
            complete(api, prompt=f"{number:04} " * 120)
    assert limit / 2 < sum(file.stat().st_size for file in folder.iterdir()) <= limit
