"""The table format, the cache, and which entries decide."""

import json
import signal
import subprocess
import sys

import msgspec
import pytest

from rocm_skinny import Tile, files, settings
from rocm_skinny.arch import Gpu
from rocm_skinny.dispatch import cache, plan
from rocm_skinny.dispatch.cache import Cache
from rocm_skinny.dispatch.database import Database
from rocm_skinny.dispatch.table import Duel, Entry, Stamp, Table, read_table
from rocm_skinny.files import FileError, format_json, write_json
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.problem import Problem
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("restart")
GPU = Gpu("gfx1151", 20)
STAMP = Stamp("Radeon 8060S", "gfx1151", 20, "2.11.0+rocm7.2", "3.6.0", KERNEL_VERSION)
TILE, PROBLEM = Tile("matrix", 16, 1), Problem(1, 64, 64)
WIN, LOSS = Duel(1, 2, 0.01), Duel(2, 1, 0.01)


def entry(problem=PROBLEM, duel=WIN, modes=("chained", "spaced", "queued"), tile=TILE):
    return Entry(problem, "hipblaslt", tile, dict.fromkeys(modes, duel))


def store(*entries, stamp=STAMP):
    stored = Cache(stamp)
    with stored.locked():
        stored.add(entries)
    return stored.path


def plan_of(problem=PROBLEM, rival="hipblaslt", modes=("spaced",)):
    return Database(GPU, STAMP).plan(problem, rival, modes)


def child(code):
    """A process that has the cache of STAMP, and need not import torch."""
    prelude = f"""
import os, signal
from rocm_skinny.dispatch.cache import *
from rocm_skinny.dispatch.table import *
cache = Cache({STAMP!r})
entry = lambda rows: Entry(Problem(1, rows, 64), "hipblaslt", {TILE!r}, {{"spaced": {WIN!r}}})
"""
    return subprocess.Popen([sys.executable, "-c", prelude + code], cwd=ROOT)


def test_a_table_is_sorted_stamped_and_has_an_entry_to_a_line():
    entries = [entry(Problem(tokens, rows, 64)) for rows in (9, 10) for tokens in (2, 16)]
    path = store(*reversed(entries))
    assert read_table(path) == Table(1, STAMP, [], entries)
    lines = path.read_text().splitlines()
    assert (lines[1], len(lines)) == ('"format": 1,', 7 + len(entries))


def test_format_1_opens_whole():
    table = read_table(ROOT / "tests/dispatch/format-1.json")
    assert format_json(table) == (ROOT / "tests/dispatch/format-1.json").read_text()
    assert (len(table.entries), len(table.rejected)) == (2, 1)


def test_an_entry_decides_only_for_its_rival_and_modes():
    store(entry())
    assert plan_of().tile == TILE
    assert plan_of(rival="vLLM 0.36.0") is None
    assert plan_of(modes=["eager"]) is None


def test_a_new_entry_replaces_only_those_that_it_covers():
    graph, eager = entry(modes=["spaced"]), entry(modes=["queued", "eager"])
    assert len(read_table(store(graph, eager)).entries) == 2
    swept = entry(duel=LOSS, modes=["chained", "spaced", "queued", "eager"])
    assert read_table(store(swept)).entries == [swept]


@pytest.mark.parametrize(
    ("change", "suggests"),
    [
        ({"kernels": KERNEL_VERSION + 1}, False),
        ({"gpu": "Radeon 8050S"}, False),
        ({"compute_units": 16}, True),
        ({"torch": "2.14.0"}, True),
        ({"triton": "3.9.0"}, True),
    ],
    ids=str,
)
def test_entries_from_elsewhere_decide_nothing(change, suggests):
    path = store(entry(), stamp=msgspec.structs.replace(STAMP, **change))
    before = path.read_bytes()
    assert plan_of() is None
    assert bool(Database(GPU, STAMP).suggestions(PROBLEM)) == suggests
    store(entry())
    assert path.read_bytes() == before


def test_the_named_table_comes_before_the_cache_and_that_before_the_shipped(tmp_path, monkeypatch):
    tiles = [Tile("wave", rows, 1) for rows in (1, 2, 3)]
    plan.SHIPPED.mkdir()
    write_json(plan.SHIPPED / "gfx1151-a.json", Table(1, STAMP, [], [entry(tile=tiles[0])]))
    assert plan_of().tile == tiles[0]
    store(entry(tile=tiles[1]))
    assert plan_of().tile == tiles[1]
    write_json(tmp_path / "mine.json", Table(1, STAMP, [], [entry(tile=tiles[2])]))
    monkeypatch.setenv(settings.TABLE, str(tmp_path / "mine.json"))
    assert plan_of().tile == tiles[2]


def test_a_named_table_for_another_gpu_is_reported(tmp_path, monkeypatch, caplog):
    other = msgspec.structs.replace(STAMP, gpu="Radeon 8050S")
    write_json(tmp_path / "mine.json", Table(1, other, [], [entry()]))
    monkeypatch.setenv(settings.TABLE, str(tmp_path / "mine.json"))
    assert plan_of() is None
    assert "it was made for Radeon 8050S" in caplog.text


def test_above_16_tokens_both_ends_of_a_range_have_to_win():
    duels = {17: WIN, 32: WIN, 33: WIN, 64: LOSS}
    assert "not 20" in plan_of(Problem(20, 64, 64)).reason
    store(*(entry(Problem(tokens, 64, 64), duel) for tokens, duel in duels.items()))
    taken = [tokens for tokens in range(17, 66) if plan_of(Problem(tokens, 64, 64)).tile]
    assert taken == list(range(17, 34))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_as_editors_save_it(encoding, tmp_path):
    table = Table(1, STAMP, [], [entry()])
    text = json.dumps(json.loads(format_json(table)), indent=2).replace("\n", "\r\n")
    (tmp_path / "t.json").write_bytes(text.encode(encoding))
    assert read_table(tmp_path / "t.json") == table


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"format": 1', '"format": 2', "$.format"),
        ('"rows": 16', '"rows": "__import__(1)"', "$.entries[0].tile.rows"),
        ('"rows": 16', '"rows": 24', "$.entries[0].tile"),
        ('"body": "matrix"', '"body": "os.system"', "$.entries[0].tile.body"),
        ('"ours_us": 1', '"ours_us": 0', "ours_us"),
        ('"ours_us": 1', '"ours_us": NaN', "ours_us"),
        ('"out_features": 64', '"out_features": 0', "$.entries[0].problem.out_features"),
        ('"tokens": 1', '"tokens": 7', "$.entries[0].problem.tokens"),
        ('"waves"', '"wavs"', "unknown field 'wavs' - at `$.entries[0].tile`"),
        ('"has_bias"', '"has_bais"', "has_bais"),
        ('"rival"', '"rivel"', "rivel"),
        ('"gfx1151"', '"../gfx"', "$.stamp.arch"),
        ("]\n}", "", "not valid JSON"),
        ("{", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_damaged_named_table_is_an_error_with_file_and_field(
    old, new, field, tmp_path, monkeypatch
):
    path, text = tmp_path / "mine.json", format_json(Table(1, STAMP, [], [entry()]))
    assert old in text
    path.write_text(text.replace(old, new, 1))
    monkeypatch.setenv(settings.TABLE, str(path))
    with pytest.raises(FileError) as error:
        plan_of()
    assert str(error.value).startswith(f"{path}: ")
    assert field in str(error.value)


def test_a_missing_or_endless_file_is_refused(tmp_path):
    with pytest.raises(FileError, match="No such file"):
        read_table(tmp_path / "none.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 34)
    with pytest.raises(FileError, match="limit of 64 MiB"):
        read_table(tmp_path / "huge.json")


def test_a_damaged_cache_is_reported_set_aside_and_rebuilt(caplog):
    path = store(entry())
    path.write_text(damaged := path.read_text()[:-40])
    assert plan_of() is None
    store(entry(Problem(2, 64, 64)))
    assert f"rebuilds its damaged cache: {path}: not valid JSON" in caplog.text
    assert len(read_table(path).entries) == 1
    assert path.with_suffix(".damaged").read_text() == damaged


def test_several_writers_lose_nothing():
    code = "for rows in range({0}, {0} + 15):\n  with cache.locked(): cache.add([entry(rows)])"
    writers = [child(code.format(first)) for first in (100, 200, 300, 400)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(Cache(STAMP).table.entries) == 60


def test_a_kill_in_mid_write_leaves_the_old_file():
    path = store(entry())
    code = """
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
with cache.locked(): cache.add([entry(100)])
"""
    assert child(code).wait() == -signal.SIGKILL
    assert read_table(path).entries == [entry()]
    assert len(read_table(store(entry(Problem(2, 64, 64)))).entries) == 2
    assert not list(path.parent.glob(".*"))


@pytest.mark.parametrize(
    ("ending", "rejected"),
    [("os.abort()", True), ("raise KeyboardInterrupt", False), ("exit(1)", False)],
)
def test_a_tile_that_kills_the_process_is_rejected_by_the_next(ending, rejected):
    assert child(f"with cache.locked(), cache.watching({TILE!r}): {ending}").wait() != 0
    store()
    assert Database(GPU, STAMP).rejects(TILE) == rejected


def test_where_nothing_can_be_written_results_last_for_the_process(tmp_path, monkeypatch, caplog):
    (tmp_path / "home").touch()  # no one can make a folder in a file, not even root
    monkeypatch.setenv(settings.CACHE, str(tmp_path / "home" / "cache"))
    database = Database(GPU, STAMP)
    for tokens in 1, 2:
        with database.cache.locked(), database.cache.watching(TILE):
            database.cache.add([entry(Problem(tokens, 64, 64))])
    assert database.plan(PROBLEM, "hipblaslt", ["spaced"]).tile == TILE
    assert caplog.text.count("cannot keep its measurements") == 1


def test_a_read_only_cache_is_still_read(monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only file system")

    path = store(entry())
    monkeypatch.setattr(cache, "FileLock", refuse)
    store(entry(Problem(2, 64, 64)))
    assert read_table(path).entries == [entry()]
    assert plan_of().tile == TILE


def test_a_full_disk_keeps_the_old_file(monkeypatch, caplog):
    def full(_):
        raise OSError("No space left on device")

    path = store(entry())
    monkeypatch.setattr(files.os, "fsync", full)
    store(entry(Problem(2, 64, 64)))
    assert read_table(path).entries == [entry()]
    assert "No space left" in caplog.text


def test_the_cache_lives_in_the_platforms_folder(tmp_path, monkeypatch):
    monkeypatch.delenv(settings.CACHE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store(entry()).parent == tmp_path / "rocm_skinny"
