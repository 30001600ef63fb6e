import hashlib
import os
import resource
import stat
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from leyden.cache import files
from leyden.cache.files import StateFiles
from leyden.errors import LeydenError
from tests.cache import fakes

A, B, C = (list(range(start, start + 41)) for start in (0, 1000, 2000))
POINT_BYTES = 160 + 128 + 3 * 44  # at token 40: its pages, its slot and three files' headers


def started(folder, limit=10**6, fingerprint="weights"):
    visit = fakes.Visitor(folder=folder, limit=limit, fingerprint=fingerprint)
    return lambda *arguments, **options: visit(*arguments, **options)[0]


def test_state_survives_a_restart_in_private_files_that_points_share(tmp_path):
    folder = tmp_path / "new"
    started(folder)(A, [18, 32, 40])
    assert sorted(path.suffix for path in folder.iterdir()) == [".kv"] * 2 + [".state"] * 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]} == {0o700, 0o600}
    assert [started(folder)(tokens) for tokens in (A, A[:40], A[:25] + B, B)] == [40, 32, 18, 0]
    assert started(folder)(A, salt="another") == 0


def test_the_disk_carries_on_from_what_memory_holds(tmp_path):
    started(tmp_path)(A, [40])
    visit = started(tmp_path)
    visit(A[:23], [22])
    assert visit(A) == 40


def test_format_1_opens(tmp_path):
    """Written here byte by byte, as docs/cache.md describes it."""
    model, tokens = fakes.Model(), A[:18]
    model.compute("s", tokens, 0, 18, range(5), 0)
    pages = [bytes(model.pages.read(page)) for page in range(5)]
    for length, kind, payload in ((16, "kv", pages[:4]), (18, "state", [pages[4], model.slots.read(0)])):
        key = hashlib.sha256(b'["weights", "s"]' + struct.pack(f"<{length}i", *tokens[:length])).hexdigest()[:32]
        name = f"{length}-{key}.{kind}"
        digests = [hashlib.sha256(text.encode()).digest()[:16] for text in ("weights", name)]
        data = b"".join([b"LEYDEN\1\0", *digests, *payload])
        (tmp_path / name).write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    assert started(tmp_path)(A, salt="s") == 18


def flip(path):
    data = bytearray(path.read_bytes())
    data[50] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["40-*.state", "32-*.kv"])
@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: os.truncate(path, 60),
        lambda path: os.truncate(path, 1),
        lambda path: os.truncate(path, 10**6),
        lambda path: path.unlink(),
        lambda path: path.write_bytes(next(path.parent.glob("16-*.kv")).read_bytes()),
    ],
)
def test_damage_costs_a_recomputation_and_one_line_and_heals(tmp_path, caplog, pattern, damage):
    started(tmp_path)(A, [18, 40])
    visit = started(tmp_path)
    damage(path := next(tmp_path.glob(pattern)))
    assert visit(A, [40]) == 18
    assert started(tmp_path)(A) == 40
    assert [path.name in record.message for record in caplog.records] == [True]


def test_a_file_that_is_bad_from_the_start_costs_one_line_too(tmp_path, caplog):
    started(tmp_path)(A, [40])
    next(tmp_path.glob("*.state")).write_bytes(b"LEYDEN\2\0 from a later release")
    assert started(tmp_path)(A, [40]) == 0
    assert started(tmp_path)(A) == 40
    assert len(caplog.records) == 1


def test_other_weights_and_other_files_are_left_alone(tmp_path, caplog):
    started(tmp_path)(A, [40])
    (tmp_path / "notes.state").write_text("mine")
    assert started(tmp_path, fingerprint="other")(A, [40]) == 0
    assert len(caplog.records) == 1
    assert started(tmp_path)(A) == 40
    started(tmp_path, limit=0)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.state"]


def test_the_limit_holds_and_the_least_recently_used_go(tmp_path):
    for tokens in (A, B, A, C, A + B + C):
        started(tmp_path, 2 * POINT_BYTES)(tokens, [len(tokens) - 1])
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * POINT_BYTES
    assert [started(tmp_path)(tokens) for tokens in (A, B, C)] == [40, 0, 40]


def test_servers_that_share_a_folder_keep_to_its_limit_and_use_each_others_state(tmp_path):
    limit = 5 * POINT_BYTES
    servers, sizes = [started(tmp_path, limit), started(tmp_path, limit)], []

    def fill(server, first):
        for start in range(first, first + 3000, 100):
            server(list(range(start, start + 41)), [40])
            with StateFiles(tmp_path, 10**9, "weights").locked():
                sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, servers, [10_000, 20_000]))
    assert limit - POINT_BYTES < max(sizes) <= limit
    servers[0](A, [40])
    servers[1](B, [40])
    assert servers[1](A) == 40


def test_a_start_leaves_alone_the_file_that_another_server_is_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0)
    partial = tmp_path / "x.leyden-partial"
    with StateFiles(tmp_path, 10**6, "weights").locked():
        partial.touch()
        started(tmp_path)
        assert partial.exists()
    started(tmp_path)
    assert not partial.exists()


def test_a_disk_that_takes_no_more_costs_one_line_and_leaves_no_debris(tmp_path, caplog):
    visit, limits = started(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        visit(A, [18, 40])
        visit(B, [40])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ["cannot be saved" in record.message for record in caplog.records] == [True]
    assert {path.suffix for path in tmp_path.iterdir()} == {".kv"}
    assert (visit(A), started(tmp_path)(A), started(tmp_path)(B)) == (40, 40, 0)


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(LeydenError, match="taken cannot be the cache's folder"):
        started(tmp_path / "taken")
