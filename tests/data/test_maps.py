"""The cache of feature maps: shared, bounded, and safe under kills."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nago.data import maps

KILLED = """
import os, numpy as np
from nago.data import maps
def parts():
    yield np.zeros((2, 100))
    os.kill(os.getpid(), 9)
maps.cached("a", (5, 100), 1e9, parts)
"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path))


def get(key, rows=5, bound=1e9, computed=None):
    """An entry of 200 bytes a row, filled with the key's code."""

    def parts():
        (computed if computed is not None else []).append(key)
        return [np.full((1, 100), ord(key))] * rows

    return maps.cached(key, (rows, 100), bound, parts)


def bytes_on_disk():
    return sum(path.stat().st_size for path in Path("maps").glob("*/*") if path.suffix in (".f16", ".partial"))


def test_those_who_ask_together_compute_once():
    computed = []
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: get("a", computed=computed), range(8)))
    assert (computed, [set(one.flat) for one in found]) == (["a"], [{ord("a")}] * 8)


@given(st.lists(st.sampled_from("abcdef"), max_size=10))
def test_it_stays_within_its_bound_and_gives_the_right_maps(keys):
    for key in keys:
        assert set(get(key, rows=ord(key) - ord("a") + 1, bound=2000).flat) == {ord(key)}
        assert bytes_on_disk() <= 2000


def test_the_entry_that_was_used_longest_ago_gives_way():
    computed = []
    for key in "abacab":
        get(key, bound=2000, computed=computed)
        subprocess.run(["sleep", "0.02"], check=True)
    assert computed == list("abcb")


def test_an_array_in_use_outlives_its_entry():
    first = get("a", bound=1000)
    get("b", bound=1000)
    assert (set(first.flat), bytes_on_disk()) == ({ord("a")}, 1000)


def test_an_array_beyond_the_bound_is_not_computed():
    computed = []
    assert (get("a", bound=999, computed=computed), computed) == (None, [])


@pytest.mark.parametrize("then", ["a", "b"])
def test_a_killed_writer_leaves_nothing_that_is_read_or_takes_room(then):
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    assert (set(get(then, bound=1000).flat), bytes_on_disk()) == ({ord(then)}, 1000)


def test_a_damaged_entry_is_computed_again():
    get("a")
    Path("maps/a/maps.f16").write_bytes(bytes(1000))
    assert set(get("a").flat) == {ord("a")}


def test_a_cache_that_cannot_be_written_gives_nothing():
    Path("maps").write_text("a file")
    assert get("a") is None
