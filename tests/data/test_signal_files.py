"""Signals as people hold them give what the same arrays give."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nago

X = np.random.default_rng(0).normal(size=(40, 12)).round(4)
Y = np.arange(40) % 2 * 2 - 1
PARTS = {"train": slice(30), "test": slice(30, None)}


def lines(rows, separator):
    return "\n".join(separator.join(map(str, row)) for row in rows) + "\n"


def ucr(suffix, separator, form="{}"):
    for part, rows in PARTS.items():
        cells = [[form.format(label), *row] for label, row in zip(Y[rows], X[rows], strict=True)]
        Path(f"Set/Set_{part.upper()}{suffix}").write_text(lines(cells, separator))
    return f"Set/Set_TRAIN{suffix}"


def ts():
    for part, rows in PARTS.items():
        cells = [[",".join(map(str, row)), label] for label, row in zip(Y[rows], X[rows], strict=True)]
        head = "# Made up\n@problemName Set\n@timeStamps false\n@classLabel true -1 1\n@data\n"
        Path(f"Set/Set_{part.upper()}.ts").write_text(head + lines(cells, ":"))
    return "Set"


def frame(names=None, **options):
    table = pd.DataFrame(X, columns=names).assign(Label=Y, split=["train"] * 30 + ["test"] * 10)
    table.to_csv("Set/all.csv", **options)
    return "Set/all.csv"


def bare_with_the_label_last():
    for part, rows in PARTS.items():
        np.savetxt(f"Set/beats_{part}.csv", np.column_stack([X[rows], Y[rows]]), delimiter=",")
    return "Set/beats_train.csv"


def medmnist():
    arrays = {"images": X, "labels": Y[:, None]}
    np.savez("Set/m.npz", **{f"{part}_{key}": one[rows] for key, one in arrays.items() for part, rows in PARTS.items()})
    return "Set/m.npz"


@pytest.mark.parametrize(
    "write",
    [
        lambda: ucr(".tsv", "\t"),
        lambda: Path(ucr(".tsv", "\t")).parent,
        lambda: ucr(".txt", "  ", "  {:.7e}"),
        ts,
        frame,
        lambda: frame([f"t{step}" for step in range(12)], sep=";", decimal=",", index_label="id", encoding="utf-8-sig"),
        bare_with_the_label_last,
        medmnist,
    ],
)
def test_each_kind_of_file_gives_the_arrays(write):
    Path("Set").mkdir()
    data = nago.load_dataset(path := write())
    assert (data.class_names, data.shape) == (("-1", "1"), (1, 12))
    for split, rows in zip((data.train, data.test), PARTS.values(), strict=True):
        np.testing.assert_array_equal(split.array[split.rows][:, 0, :, 0], X[rows])
        np.testing.assert_array_equal(split.labels[split.rows], Y[rows] > 0)
    nago.fit("speedrun", path, epochs=1, output="run")
    assert nago.predict("run", path)[-1]["probability"] == pytest.approx(
        nago.predict("run", X[29 if "train" in str(path).lower() else -1])[0]["probability"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "label,t1,t2,t3\na,1,2,3\nb,1,,3\n", "row 3: value 2 is '', and no number"),
        ("a.csv", "label,t1,t2,t3\na,1,2,3\n,1,2,4\n", "row 3: label is '', which marks a missing"),
        ("a.csv", "label;t1;t2;t3\na;1,5;2;3\nb;1.500;2;4\n", "row 3: numbers have both points and commas"),
        ("a.csv", lines(X, ","), "give --label-column"),
        ("a.ts", "@classLabel true a b\n@data\n1,2,3:a\n1,2,3:4,5,6:b\n", "row 4 needs as many channels"),
        ("a.ts", "@timeStamps true\n@data\n(0,1),(1,2):a\n", "has time stamps"),
        ("a.ts", "no signals", "no signals below a line @data"),
    ],
)
def test_a_fault_is_named_with_its_row(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(nago.ConfigError, match=message):
        nago.load_dataset(name)


def test_a_column_of_subjects_is_refused_until_it_is_named():
    pd.DataFrame(X).assign(label=Y, subject=np.arange(40) // 4).to_csv("a.csv", index=False)
    with pytest.raises(nago.ConfigError, match="may name groups"):
        nago.load_dataset("a.csv")
    data = nago.load_dataset("a.csv", group_column="subject")
    assert data.shape == (1, 12) and not set(data.train.group_list) & set(data.test.group_list)


def test_a_table_of_files_with_many_labels_is_not_taken_for_signals():
    Path("a.csv").write_text("id,cat,dog,bird\n1.jpg,0,1,1\n2.jpg,1,0,0\n")
    with pytest.raises(nago.ConfigError, match="there is no file"):
        nago.load_dataset("a.csv", path_column="id", label_column="cat,dog,bird", target="labels")


def ramps(lengths):
    return [np.linspace(-1, 1, length) * (-1) ** index + 0.01 * index for index, length in enumerate(lengths)]


def test_unequal_lengths_train_predict_and_export():
    rows = ramps(range(10, 50))
    padded = [[index % 2, *row, *["NaN"] * (49 - len(row))] for index, row in enumerate(rows)]
    Path("U_TRAIN.tsv").write_text(lines(padded, "\t"))
    result = nago.fit("speedrun", "U_TRAIN.tsv", epochs=6, output="run")
    assert result.test_accuracy == 1 and result.model.input_shape == (1, 49)
    new = ramps([7, 90])
    expected = nago.predict("run", new)
    assert [row["class"] for row in expected] == ["0", "1"]
    np.save("long.npy", new[1])
    assert nago.predict(nago.export("run", "m.onnx"), "long.npy")[0]["class"] == "1"
    printed = subprocess.run([sys.executable, "m.onnx.py", "long.npy"], capture_output=True, text=True).stdout
    assert printed == f"1 {expected[1]['probability']:.1%}\n"


def test_a_longer_signal_moves_no_other_across_the_split():
    before, after = (
        nago.Dataset.from_arrays(ramps(lengths), np.arange(len(lengths)) % 2)
        for lengths in (range(10, 70), range(10, 71))
    )
    assert set(before.train.keys) <= set(after.train.keys) and set(before.test.keys) <= set(after.test.keys)


def test_a_network_for_one_length_takes_no_other():
    nago.fit("speedrun", nago.Dataset.from_arrays(X, Y), epochs=1, output="run")
    with pytest.raises(nago.ConfigError, match=r"Row 1 of The input has the shape \(1, 13\)"):
        nago.predict("run", ramps([12, 13]))


def test_a_line_break_within_a_quoted_cell_starts_no_row():
    rows = [f'{index % 2},"a note\non two lines, {index}",{index},{index + 1},{index * 2},7' for index in range(20)]
    Path("d.csv").write_text("\n".join(["label,note,t1,t2,t3,t4", *rows]))
    data = nago.load_dataset("d.csv")
    assert len(data.train) + len(data.test) == 20 and data.shape == (1, 4)
