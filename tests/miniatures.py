"""Tiny data sets in the published layouts. Every image has its class's colour, so a label can be checked by sight."""

import pickle
import tarfile
import zlib

import numpy as np
from PIL import Image
from scipy.io import savemat

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
WNIDS = ["n01440764", "n01443537", "n02119789"]
DEVKIT_IDS = [2, 3, 1]
VALIDATION = [2, 0, 1, 1]


def photo(path, label, format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (90, 70), COLOURS[label])
    mark = zlib.crc32("/".join(path.parts[-3:]).encode())  # In a far corner, so that no two are copies.
    image.paste(tuple(mark.to_bytes(4)[:3]), (80, 60, 90, 70))
    image.save(path, format or "JPEG")


def classes(root, names, count, suffix=".jpg"):
    for label, name in enumerate(names):
        for index in range(count):
            photo(
                root / name / f"img {index}{suffix.upper() if index else suffix}", label, "GIF" if index == 2 else None
            )


def cifar(root, hundred, binary):
    folder = (
        root
        / {0: "cifar-10-batches-py", 1: "cifar-10-batches-bin", 2: "cifar-100-python", 3: "cifar-100-binary"}[
            2 * hundred + binary
        ]
    )
    folder.mkdir(parents=True)
    labels, prefix = [0, 1, 2, 2, 1, 0], "fine_" if hundred else ""
    planes = np.repeat(np.array([COLOURS[label] for label in labels], np.uint8), 1024, axis=1)
    for index, name in enumerate(
        ["train", "test"] if hundred else [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    ):
        planes[:, -1] = 6 * index + np.arange(6)
        if binary:
            columns = [np.ones(6), labels, planes][not hundred :]
            (folder / f"{name}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
        else:
            record = {"data": planes, f"{prefix}labels": labels, "coarse_labels": [1] * 6}
            (folder / name).write_bytes(pickle.dumps(record, protocol=2 + index % 4))
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("red\ngreen\nblue\n\n")
    else:
        meta = {f"{prefix}label_names".encode(): [b"red", b"green", b"blue"]}
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta))


def imagenet(root, form):
    base = root / "ILSVRC" / "Data" / "CLS-LOC" if form == "kaggle" else root
    classes(base / "train", WNIDS, 3, ".JPEG")
    stems = [f"ILSVRC2012_val_{index + 1:08d}" for index in range(len(VALIDATION))]
    for stem, label in zip(stems, VALIDATION, strict=True):
        photo(base / "val" / (WNIDS[label] if form == "folders" else "") / f"{stem}.JPEG", label)
    photo(base / "test" / "ILSVRC2012_test_00000001.JPEG", 0)
    if form == "kaggle":
        lines = [f"{stem},{WNIDS[label]} 1 2 3 4 " for stem, label in zip(stems, VALIDATION, strict=True)]
        (root / "LOC_val_solution.csv").write_text("\r\n".join(["ImageId,PredictionString", *lines[::-1]]))
    elif form != "folders":
        data = root / "ILSVRC2012_devkit_t12" / "data"
        data.mkdir(parents=True)
        kinds = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O"), ("gloss", "O"), ("num_children", "O")]
        synsets = sorted((id, wnid, "a", "b", 0) for id, wnid in zip(DEVKIT_IDS, WNIDS, strict=True))
        savemat(data / "meta.mat", {"synsets": np.array([*synsets, (4, "n00001740", "a", "b", 3)], kinds)})
        (data / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{DEVKIT_IDS[x]}\n" for x in VALIDATION))
        if form == "archive":
            with tarfile.open(f"{data.parent}.tar.gz", "w:gz") as archive:
                archive.add(data.parent, data.parent.name)
            data.parent.rename(root / ".gone")


def mit67(root, inner):
    names = ["bakery", "bar", "pool inside"]
    classes(root / inner, names, 5)
    for file, indices in ("TrainImages.txt", (1, 2, 3)), ("TestImages.txt", (4,)):
        (root / file).write_text("\r\n".join(f"{name}/img {i}.JPG" for name in names for i in indices), "utf-8-sig")


def flowers102(root):
    labels = [2, 0, 1] * 5
    for id, label in enumerate(labels, 1):
        photo(root / "flowers-102" / "jpg" / f"image_{id:05d}.jpg", label)
    savemat(root / "flowers-102" / "imagelabels.mat", {"labels": np.array([labels], np.uint8) + 1})
    ids = {"trnid": [[15, 14, 13]], "valid": [[1, 2, 3]], "tstid": [list(range(4, 13))]}
    savemat(root / "flowers-102" / "setid.mat", ids)


def sorted_copy(root):
    classes(root / "train", "abc", 4), classes(root / "test", "abc", 1)


LAYOUTS = {  # The data set, how to make it, the split to ask for, and its training and test images.
    "cifar10 python": ("cifar10", lambda root: cifar(root, False, False), None, 30, 6),
    "cifar10 binary": ("cifar10", lambda root: cifar(root, False, True), None, 30, 6),
    "cifar100 python": ("cifar100", lambda root: cifar(root, True, False), None, 6, 6),
    "cifar100 binary": ("cifar100", lambda root: cifar(root, True, True), None, 6, 6),
    **{
        f"imagenet {form}": ("imagenet", lambda root, form=form: imagenet(root, form), None, 9, 4)
        for form in ("folders", "devkit", "archive", "kaggle")
    },
    "mit67": ("mit67", lambda root: mit67(root, "Images"), "official", 9, 3),
    "mit67 80/20": ("mit67", lambda root: mit67(root, "indoorCVPR_09/Images"), "80/20", 12, 3),
    "flowers102": ("flowers102", flowers102, None, 6, 9),
    "flowers102 80/20": ("flowers102", flowers102, "80/20", 12, 3),
    "sport8": ("sport8", lambda root: classes(root / "event_img", ["RockClimbing", "bocce", "polo"], 6), None, 12, 6),
    "sport8 sorted": ("sport8", sorted_copy, None, 12, 3),
}


def noise(path, seed, size=(8, 8), **options):
    """An image that is no copy of one with another seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)


def tree(root, folders):
    """BMP files, all different. `folders` has the number of them in each folder."""
    paths = [root / folder / f"{index}.bmp" for folder, count in folders.items() for index in range(count)]
    for seed, path in enumerate(paths):
        noise(path, seed)
    return root
