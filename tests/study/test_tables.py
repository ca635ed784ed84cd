import bz2
import gzip
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import pytest

import nago

CLEAN = "op,depth,error,size\nconv,1,0.25,900\nconv,2,0.5,1300\npool,1,0.75,2500.5\n"
GERMAN = "op;depth;error;size\nconv;1;0,25;900\nconv;2;0,5;1.300\npool;1;0,75;2.500,5\n"


def table(text, choices="op", numbers="depth", **options):
    Path("t.csv").write_bytes(text.encode())
    return nago.Table("t.csv", choices, numbers, **options)


def contents(found):
    return [(config, found(config, 1, 0)) for config in found.configs()]


def choices_of(*texts):
    rows = "".join(f'"{text}",{0.9 / place}\n' for place, text in enumerate(texts, 1))
    return table(f"op,error\n{rows}", numbers=())


@pytest.mark.parametrize(
    "texts",
    [
        ("110010001000100010001", "110010001000100010010"),
        ("010", "10"),
        ("1.1", "1.10"),
        ("007", "8"),
        ("1e3", "1000"),
        ("3_3", "5_5"),
        ("12e345", "7"),
        ("64,128", "128,256"),
        ("max", "sum", "mean"),
        ("Concat", "Sum", "Mean"),
        ("partial", "total"),
    ],
)
def test_choices_that_are_text_stay_text(texts):
    found = choices_of(*texts)
    assert [(config["op"], found.rows(config)[0]["op"]) for config in found.configs()] == [(x, x) for x in texts]
    assert nago.search(task=found, method="random", budgets=[1], trials=16).best().config == {"op": texts[-1]}


def test_choices_that_are_numbers_stay_numbers():
    found = choices_of("0", "16", "0.50", "0.30000000000000004", "1e-3", "none")
    assert [config["op"] for config in found.configs()] == [0, 16, 0.5, 0.1 + 0.2, 0.001, "none"]


def test_a_table_can_be_read_as_version_1_did():
    found = choices_of("010", "10", "7")
    old = found.as_in_version_1()
    assert old.configs() == [{"op": 10}, {"op": 7}]
    assert [row["op"] for row in old.rows({"op": 10})] == [10, 10]
    assert len(found.configs()) == 3


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "sep=;\r\n" + GERMAN.replace("\n", "\r\n"),
        GERMAN.replace(";2.500,5", ";2500,5"),
        CLEAN.replace("1300", '"1,300"').replace("2500.5", '"2,500.5"'),
        '"Results,\nof May"\n\n,,,\n' + CLEAN,
        CLEAN.replace("\n", "\n\n,,,\n \n"),
        CLEAN + CLEAN.partition("\n")[0],
    ],
    ids=range(8),
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(text):
    assert contents(table(text)) == contents(table(CLEAN))


def test_other_columns_show_what_a_separator_means():
    assert table('op,depth,error\na,"1,300",0.5\n').configs() == [{"op": "a", "depth": 1300}]
    assert table("op;depth;error\n0,5;1,300;0,5\n").configs() == [{"op": 0.5, "depth": 1.3}]
    assert table("op;depth;error\n64,128;1.300;0,5\n").configs() == [{"op": "64,128", "depth": 1300}]
    assert contents(table('op,depth,error,kernel\na,1,0.5,"3,3"\n'))[0][1]["kernel"] == "3,3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Total,,1.5,4700.5\n", "row 5: .*'Total'.*Delete"),
        (CLEAN + "\nTOTAL:,4,9,9\n", "row 6: .*'TOTAL:'"),
        (CLEAN + "mean,,0.5,1566.83\n", "row 5: .*'mean'"),
        (CLEAN + ",,1.5,4700.5\n", "row 5: .*'1.5'"),
        (CLEAN + "Source: our cluster\n", "row 5: .*'Source: our cluster'"),
        ("Title\nop;depth;size\na;1;900\nb;1;1,300\n", "row 4: size is '1,300'.*1300 or 1.3"),
        (CLEAN.replace("0.75", '"0,75"'), "row 4: error is '0,75'"),
        (CLEAN.replace("conv,2", "conv,two"), "row 3: depth is 'two'"),
    ],
    ids=range(8),
)
def test_a_doubtful_row_is_named(text, message):
    with pytest.raises(nago.ConfigError, match=message):
        table(text)


def test_where_can_leave_a_total_out_and_a_choice_named_mean_may_lack_a_key():
    assert contents(table(CLEAN + "Total,,1.5,\n", where=lambda row: row["op"] != "Total")) == contents(table(CLEAN))
    assert table(CLEAN + "mean,,0.3,10\n").configs()[-1] == {"op": "mean"}


def test_nas_bench_tables_share_the_reader():
    Path("t.csv").write_text("NAS-Bench-101\nadjacency;ops;error\n1;;0,5\n101;3;0,25\n")
    found = nago.NasBench101("t.csv", lambda row, budget: row["error"])
    assert [found(found.space.member(index), 1, 0) for index in (0, 1)] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("head", "unit", "cause"),
    [
        (b"op,depth\n", b"conv,1\n", "rows"),
        (b"op,depth\n", b"\r", "rows"),
        (b"op,depth\n", b"1", "line is longer"),
        (b"op,depth" + b"," * 5000 + b"\n", b"a\n", "cells"),
        (b"op,depth" + b"," * 60_000 + b"\n", b"a\n", "columns"),
        (b"op,depth\n", b"a," + b"1" * 9000 + b"\n", "bytes"),
    ],
    ids=range(6),
)
def test_a_file_that_unpacks_to_gigabytes_is_refused_in_little_memory(head, unit, cause):
    Path("t.csv.gz").write_bytes(gzip.compress(head) + gzip.compress(unit * (2**20 // len(unit))) * 2500)
    load = nago.Table
    tracemalloc.start()
    try:
        with pytest.raises(nago.ConfigError, match=cause):
            load("t.csv.gz", "op", "depth")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def zipped(content):
    with zipfile.ZipFile("made.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", content)
    return Path("made.zip").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)]
)
def test_an_archive_loads_and_a_damaged_one_is_refused(suffix, pack):
    path = Path(f"t.csv.{suffix}")
    packed = pack(CLEAN.encode())
    path.write_bytes(packed)
    assert contents(nago.Table(path, "op", "depth")) == contents(table(CLEAN))
    for damaged in b"", CLEAN.encode(), packed[:-20], packed[:40] + bytes(12) + packed[52:]:
        path.write_bytes(damaged)
        with pytest.raises(nago.ConfigError, match="cannot be read"):
            nago.Table(path, "op", "depth")


def test_a_true_minus_sign_and_no_break_spaces_give_the_clean_numbers():
    Path("t.csv").write_text("op;size;gain\nré;1\u00a0300;\u22120,5\nb;2\u202f000\u202f000;1,5\n", "utf-8")
    table = nago.Table("t.csv", "op", "size")
    assert table.configs() == [{"op": "ré", "size": 1300}, {"op": "b", "size": 2_000_000}]
    assert table(table.configs()[0], 1, 0) == {"gain": -0.5}
