import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, TINY, image_folder
from miniatures import COLOURS, LAYOUTS, cifar, classes, mit67, photo
from PIL import Image, ImageCms
from torchvision import datasets, transforms

import nago
from nago.data import augment, batches, images, listing
from nago.data.formats import images as formats_images
from nago.data.splitting import four_fifths

CPU = torch.device("cpu")
QUICK = ["--device", "cpu", "--precision", "float32", "--no-compile"]


def served(split, size):
    """The pixels in 0..255 as (images, channels, side, side), and their labels."""
    pairs = batches.Batches(split, size, [0] * 3, [1 / 255] * 3, CPU).in_order(4)
    return tuple(map(torch.cat, zip(*pairs, strict=True)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_its_labels_and_is_searched_and_trained_without_a_write(layout, cli, tmp_path):
    name, make, split, train, test = LAYOUTS[layout]
    make(root := tmp_path / "data")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    for where in {"dataset": root}, {"dataset": name, "data_dir": root}:
        data = nago.load_dataset(**where, split=split)
        assert (len(data.train), len(data.test), len(data.class_names)) == (train, test, 3)
        assert nago.describe_dataset(**where, split=split) == data.info
        for part in data.train, data.test:
            pixels, labels = served(part, data.image_size)
            np.testing.assert_allclose(pixels[:, :, 9, 9], np.array(COLOURS)[labels], atol=3)
    assert data.image_size == (32 if "cifar" in name else 224)

    flags = ["--dataset", name, "--data-dir", root, *(["--split", split] if split else []), *QUICK]
    small = "--space", "hnag-small", "--pin", "top_n=3,mid_n=1", "--max-params", "6k", "--max-epochs", 1, "--trials", 1
    cli("search", *flags, *small, "--output", "s")
    result = json.loads(cli("train", "s", "--epochs", 1, *QUICK, "--output", "run", "--json").stdout)
    again = json.loads(cli("eval", "run", "--precision", "float32", "--json").stdout)
    assert again == {key: result[key] for key in again}
    assert result["test_images"] == test
    assert (
        result["split"]
        == nago.load_study("s").summary()["split"]
        == nago.load_dataset(name, data_dir=root, split=split).split
    )
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_our_cifar_equals_torchvisions(monkeypatch):
    cifar(Path("data"), hundred=False, binary=False)
    folder, noise = Path("data/cifar-10-batches-py"), np.random.default_rng(0).integers(256, size=(4, 3072), dtype="u1")
    (folder / "test_batch").write_bytes(pickle.dumps({"data": noise, "labels": [0, 2, 1, 1]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["a", "b", "c"]}))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    theirs, ours = datasets.CIFAR10("data", train=False), nago.load_dataset("CIFAR-10", data_dir="data").test
    assert (ours.images == theirs.data).all()
    assert ours.labels.tolist() == theirs.targets


def test_a_cifar_file_cannot_run_code():
    cifar(Path("data"), hundred=True, binary=False)
    Path("data/cifar-100-python/train").write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    with pytest.raises(nago.ConfigError, match=r"os\.mkdir"):
        nago.load_dataset("cifar100", data_dir="data")
    assert not Path("ran").exists()


def test_missing_cifar_is_downloaded_by_torchvision(monkeypatch):
    asked = []

    def download(url, root, filename, md5):
        asked.append((url, md5))
        cifar(root, hundred=True, binary=False)

    monkeypatch.setattr(datasets.utils, "download_and_extract_archive", download)
    assert len(nago.load_dataset("cifar100", data_dir="data").train) == 6
    assert asked == [(datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5)]


@pytest.mark.parametrize("name", ["imagenet", "mit67", "flowers102", "sport8"])
def test_missing_data_says_where_to_get_it_and_where_it_was_looked_for(name, cli):
    message = cli("search", "--dataset", name, "--data-dir", "empty", status=2).stderr
    assert "http" in message
    assert "looked for in empty/" in message


def test_the_80_20_split_has_the_published_counts_of_sport8():
    kept = four_fifths(np.repeat(np.arange(8), [194, 200, 137, 236, 182, 250, 190, 190]))
    assert (kept.sum(), (~kept).sum()) == (1261, 318)


def test_a_run_is_not_scored_on_a_split_that_it_trained_on():
    mit67(Path("data"), "Images")
    nago.fit(TINY.sample(0, 16, 3, 3), "mit67", data_dir="data", split="80/20", epochs=1, output="run")
    assert nago.evaluate("run", "data")["split"] == "80/20"
    with pytest.raises(nago.ConfigError, match="holds test images"):
        nago.evaluate("run", split="official")


def test_data_check_counts_and_names_everything(cli):
    image_folder(Path("d/train"), count=3), image_folder(Path("d/val"), ["red"], 2)
    for name in "IMG_1.HEIC", "notes.txt", "bad.jpg":
        Path("d/train/red", name).write_bytes(b"junk")
    found = json.loads(cli("data", "check", "d", "--json").stdout)
    assert found["counts"] == {"train": {"blue": 3, "red": 3}, "test": {"blue": 0, "red": 2}}
    assert (found["skipped"], list(found["broken"])) == ({".heic": 1, ".txt": 1}, ["d/train/red/bad.jpg"])
    shown = cli("data", "check", "d").stdout
    assert all(word in shown for word in ("IMG_1.HEIC", "Convert", "bad.jpg"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(orientation, suffix):
    upright = np.kron(np.arange(8, dtype=np.uint8).reshape(2, 4) * 30, np.ones((48, 48), np.uint8))
    turns = {1: upright, 2: upright[:, ::-1], 3: upright[::-1, ::-1], 4: upright[::-1], 5: upright.T}
    turns |= {6: np.rot90(upright), 7: upright[::-1, ::-1].T, 8: np.rot90(upright, -1)}
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(turns[orientation]).save(path := Path(f"a.{suffix}"), exif=exif)
    np.testing.assert_allclose(images.decode_reduced(path, 16)[4::8, 4::8, 0], upright[::48, ::48], atol=4)
    np.testing.assert_allclose(
        images.decode(path, 16, images.centre())[4::8, 4::8, 0], upright[::48, 48:144:48], atol=4
    )


def test_profiles_palettes_and_depths_give_the_colours_that_a_viewer_shows():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]  # This file's first channel is blue.
    swapped = bytes(profile).replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 9, 99, 199])
    cases = {
        "profile.png": (Image.new("RGB", (4, 4), (200, 90, 10)), {"icc_profile": swapped}, (10, 90, 200)),
        "bad profile.png": (Image.new("RGB", (4, 4), (200, 90, 10)), {"icc_profile": b"junk"}, (200, 90, 10)),
        "palette.gif": (palette, {}, (9, 99, 199)),
        "clear.png": (palette, {"transparency": 1}, (255, 255, 255)),
        "half.png": (Image.new("LA", (4, 4), (0, 128)), {}, (127, 127, 127)),
        "bits.png": (Image.new("1", (4, 4), 1), {}, (255, 255, 255)),
        "dark.png": (Image.new("I;16", (4, 4), 200), {}, (1, 1, 1)),
        "deep.pgm": (Image.new("I", (4, 4), 100 * 257), {}, (100, 100, 100)),
        "float.tiff": (Image.new("F", (4, 4), 0.4), {}, (102, 102, 102)),
        "lab.tiff": (Image.new("RGB", (4, 4), (90, 140, 60)).convert("LAB"), {}, (90, 140, 60)),
        "a.tga": (Image.new("RGB", (4, 4), (1, 2, 3)), {}, (1, 2, 3)),
    }
    for name, (image, options, expected) in cases.items():
        image.save(name, **options)
        np.testing.assert_allclose(images.decode(Path(name), 4, images.whole)[1, 1], expected, atol=2, err_msg=name)


@pytest.fixture(params=["cached", "streamed"])
def served_how(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(formats_images, "CACHED_PIXELS", 0)
    return request.param


@pytest.mark.parametrize("is_published", [True, False])
def test_photographs_are_evaluated_as_torchvision_would_and_predicted_alike(served_how, is_published):
    """A published set shows the centre of each, as its recipe has it, and a user's the whole."""
    rng = np.random.default_rng(0)
    for part, name in ("train", "a"), ("train", "b"), ("test", "a"):
        Path("d", part, name).mkdir(parents=True)
        picture = Image.fromarray(rng.integers(256, size=(6, 9, 3), dtype=np.uint8)).resize((1200, 800))
        picture.save(f"d/{part}/{name}/x.jpg", quality=95)
    where = {"dataset": "sport8", "data_dir": "d"} if is_published else {"dataset": "d"}
    steps = [transforms.Resize(256), transforms.CenterCrop(224)] if is_published else [transforms.Resize((224, 224))]
    expected = transforms.Compose([*steps, transforms.PILToTensor()])(Image.open("d/test/a/x.jpg"))
    assert (served(nago.load_dataset(**where).test, 224)[0][0] - expected).abs().mean() < 1
    result = nago.fit(TINY.sample(0, 224, 3, 2), **where, epochs=1, precision="float32", output="run")
    assert nago.predict("run", "d/test")[0]["top"]["a"] == pytest.approx(np.exp(-result.metrics["test_loss"]), abs=0.01)
    notes = {entry.key for entry in onnx.load(nago.export("run", "m.onnx")).metadata_props}
    assert ("centre_crop" in notes) == is_published


def test_an_epoch_of_photographs_is_seeded_whatever_the_workers_and_survives_a_broken_file(served_how, caplog):
    classes(Path("d/train"), "abc", 3), classes(Path("d/test"), "abc", 1)
    Path("d/train/a/bad.jpg").touch(), Path("d/test/a/bad.jpg").touch()
    data = nago.load_dataset("d", image_size=72)

    def epoch(workers, seed):
        return list(batches.Batches(data.train, 72, *data.normalisation, CPU, workers).shuffled(5, "photo", 0, seed))

    torch.testing.assert_close(epoch(1, 0), epoch(3, 0), rtol=0, atol=0)
    assert not torch.equal(epoch(1, 0)[0][0], epoch(1, 1)[0][0])
    assert {x.shape for x, _ in epoch(2, 0)} == {(5, 3, 72, 72)}
    assert served(data.test, 72)[1].tolist() == [0, 1, 2]
    assert "bad.jpg" in caplog.text
    assert len(data.train) == 9


def test_a_streamed_file_that_breaks_later_is_named_and_no_other_takes_its_place(monkeypatch):
    monkeypatch.setattr(formats_images, "CACHED_PIXELS", 0)
    classes(Path("d/train"), "abc", 2), classes(Path("d/test"), "abc", 1)
    data = nago.load_dataset("d", image_size=72)
    Path("d/train/b/img 0.jpg").write_bytes(b"")
    with pytest.raises(nago.ConfigError, match=r"b/img 0\.jpg"):
        served(data.train, 72)


@pytest.mark.parametrize("size", [(500, 375), (100, 900)])
def test_random_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    theirs = [
        transforms.RandomResizedCrop.get_params(Image.new("L", size), [0.08, 1], [3 / 4, 4 / 3]) for _ in range(1500)
    ]
    draws = np.random.default_rng(0).random((1500, listing.CROP_DRAWS)).tolist()
    boxes = [listing.random_window(row)(*size) for row in draws]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    for figure in np.mean, np.std:
        np.testing.assert_allclose(figure(ours, axis=0), figure(theirs, axis=0), rtol=0.08, atol=1)


def test_colour_jitter_equals_torchvisions_steps_but_for_the_hue(monkeypatch):
    factors = iter([1.2, 0.7, 1.3, 0.0, 1.0, 1.0, 1.0, 2 * np.pi / 3])
    monkeypatch.setattr(augment, "_uniform", lambda x, *_: torch.full((len(x),), next(factors)))
    x, steps = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), transforms.functional
    expected = steps.adjust_saturation(steps.adjust_contrast(steps.adjust_brightness(x, 1.2), 0.7), 1.3)
    for wanted in expected, steps.adjust_hue(x, 1 / 3):  # At thirds of a turn, the two kinds of hue agree.
        found = augment.colour_jitter(x.permute(0, 2, 3, 1), None).permute(0, 3, 1, 2)
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_a_large_folders_index_is_reused_until_a_file_comes_or_goes(monkeypatch):
    root, scans, scan = image_folder(Path("d")), [], listing._Scan
    monkeypatch.setattr(listing, "INDEXED_FROM", 10)
    monkeypatch.setattr(listing, "_Scan", lambda *args: scans.append(1) or scan(*args))
    for folder in root, *root.iterdir():
        os.utime(folder, (1, 1))
    first, second = (listing.list_images(root, write=True) for _ in range(2))
    assert (len(scans), first.digest) == (1, second.digest)
    photo(root / "red" / "new.jpg", 0)
    assert len(listing.list_images(root, write=True)) == 21


def test_processes_that_start_together_decode_once():
    classes(Path("d/train"), "abc", 20), classes(Path("d/test"), "abc", 1)
    code = "import logging, nago; logging.basicConfig(); logging.getLogger('nago').setLevel('DEBUG'); "
    code += "print(nago.load_dataset('d', test=False).normalisation)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    printed, logged = zip(*(process.communicate() for process in processes), strict=True)
    assert set(printed) == {f"{nago.load_dataset('d').normalisation}\n"}
    assert "".join(logged).count("Decoding") == 1


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet", "mit67", "flowers102", "sport8"])
def test_each_recipe_plans_its_search_and_trains_samples_of_another_sets_winner(name, cli):
    recipes = ROOT / "experiments" / "recipes"
    plan = cli("search", recipes / f"{name}_search.yaml", "--dry-run", "--no-estimate", "--json")
    assert json.loads(plan.stdout)["max_params"] == (4e6 if "cifar" in name else 6e6)
    nago.search(space="hnag-small", pins="mid_n=1,top_n=3", task=lambda *_: 0.5, trials=1, output="s")
    next(make for dataset, make, *_ in LAYOUTS.values() if dataset == name)(Path("data"))
    flags = "--data-dir", "data", "--epochs", 1, "--warmup-epochs", 0, "--max-params", "6k", *QUICK, "--json"
    result = json.loads(cli("train", "s", "--config", recipes / f"{name}_train.yaml", "-n", 2, *flags).stdout)
    arch = nago.load_model(result["runs"][1]["output"]).arch
    assert (result["count"], result["dataset"], arch.classes, arch.image_size) == (
        2,
        name,
        3,
        32 if "cifar" in name else 224,
    )
