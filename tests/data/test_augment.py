import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from nago.data import augment
from nago.data.augment import mixed, warp
from nago.data.batches import Batches
from nago.data.split import Split


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def epoch(pixels, kind, seed=0):
    _, side, _, channels = pixels.shape
    split = Split(pixels, np.zeros(len(pixels), int))
    batches = Batches(split, side, [0.0] * channels, [1.0] * channels, torch.device("cpu"))
    return torch.cat([x for x, _ in batches.shuffled(10, kind, 0, seed)])


def test_shift_gives_every_padded_window_and_no_mirror_image():
    image = np.arange(1, 65, dtype=np.uint8).reshape(8, 8)
    padded = np.pad(image, 1)
    windows = {padded[top : top + 8, left : left + 8].tobytes() for top in range(3) for left in range(3)}
    found = epoch(np.tile(image[None, :, :, None], (200, 1, 1, 1)), "shift")
    assert {(255 * x).round().byte().numpy().tobytes() for x in found} == windows


@pytest.mark.parametrize(("side", "channels", "usual"), [(8, 1, "crop"), (32, 5, "crop"), (72, 3, "photo")])
def test_strong_is_seeded_and_changes_the_usual_batches(side, channels, usual):
    pixels = np.random.default_rng(0).integers(256, size=(10, side, side, channels), dtype=np.uint8)
    found = epoch(pixels, "strong")
    assert found.shape == (10, channels, side, side) and found.min() >= 0 and found.max() <= 1 + 1e-6
    assert torch.equal(found, epoch(pixels, "strong"))
    assert not torch.equal(found, epoch(pixels, "strong", seed=1))
    assert not torch.equal(found, epoch(pixels, usual))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("brightness", lambda x: vision.adjust_brightness(x, 1.5)),
        ("saturation", lambda x: vision.adjust_saturation(x, 1.5)),
        ("contrast", lambda x: vision.adjust_contrast(x, 1.5)),
        ("sharpness", lambda x: vision.adjust_sharpness(x, 1.5)),
        ("posterize", lambda x: vision.posterize((255 * x).round().byte(), 5) / 255),
        ("solarize", lambda x: vision.solarize(x, 0.5)),
        ("autocontrast", vision.autocontrast),
        ("rotate", lambda x: vision.rotate(x, 67.5, InterpolationMode.BILINEAR)),
        ("translate_x", lambda x: vision.affine(x, 0, [-3, 0], 1, [0, 0])),
        ("translate_y", lambda x: vision.affine(x, 0, [0, -3], 1, [0, 0])),
    ],
)
def test_operations_equal_torchvisions_inside_the_border(name, reference):
    x = torch.randint(20, 230, (2, 3, 20, 20), generator=seeded()) / 255
    found = getattr(augment, name)(x.permute(0, 2, 3, 1), torch.full((2, 1, 1, 1), 0.5)).permute(0, 3, 1, 2)
    torch.testing.assert_close(found[..., 1:-1, 1:-1], reference(x)[..., 1:-1, 1:-1], atol=1e-3, rtol=0)


def test_equalize_spreads_levels_evenly_and_keeps_a_flat_channel():
    x = torch.tensor([[3, 9], [200, 9], [4, 9], [50, 9]]).view(1, 2, 2, 2) / 255
    found = augment.equalize(x, torch.zeros(1))
    torch.testing.assert_close(found[..., 0].flatten(), torch.tensor([0, 1, 1 / 3, 2 / 3]))
    assert torch.equal(found[..., 1], x[..., 1])


def test_each_image_keeps_its_place_and_gets_each_operation_as_often(monkeypatch):
    monkeypatch.setattr(augment, "OPERATIONS", [lambda x, _, i=i: x + 10 * i for i in range(4)])
    generator = seeded()
    x = torch.arange(5.0).view(5, 1, 1, 1)
    found = torch.stack([augment.trivial_augment(x, generator).flatten().long() for _ in range(600)])
    assert (found % 10 == torch.arange(5)).all()
    assert all(110 < count < 190 for column in found.T for count in (column // 10).bincount(minlength=4))


def test_trivial_augment_reads_nothing_back():
    x = torch.empty(20, 8, 8, 3, device="meta")  # Reading a number of a meta tensor is an error.
    assert augment.trivial_augment(x, None).shape == x.shape


@pytest.mark.parametrize(("mixup", "cutmix"), [(0, 0), (0.4, 0), (0, 1), (1, 1)])
def test_mixed_probabilities_are_each_images_share_of_the_pixels(mixup, cutmix):
    labels = torch.tensor([2, 0, 1])
    pure = torch.eye(3)[labels]
    images = pure[:, :, None, None].repeat(1, 1, 7, 9)
    rng = np.random.default_rng(0)
    kinds = set()
    for _ in range(30):
        found, probabilities = mixed(images, labels, 3, mixup, cutmix, rng)
        torch.testing.assert_close(probabilities, found.mean((2, 3)))
        torch.testing.assert_close(probabilities.sum(1), torch.ones(3))
        if 0 < probabilities[0, 2] < 1:
            kinds.add("cutmix" if torch.equal(found, found.round()) else "mixup")
    assert kinds == {name for name, alpha in [("mixup", mixup), ("cutmix", cutmix)] if alpha}
    assert torch.equal(images.mean((2, 3)), pure)


def test_light_gives_every_window_of_the_reflected_image_and_their_mirror_images():
    image = torch.rand(1, 6, 6, 2, generator=torch.Generator().manual_seed(0))
    padded = torch.nn.functional.pad(image.permute(0, 3, 1, 2), (2, 2, 2, 2), mode="reflect").permute(0, 2, 3, 1)[0]
    windows = [padded[top : top + 6, left : left + 6] for top in range(5) for left in range(5)]
    expected = torch.stack([*windows, *(window.flip(1) for window in windows)])
    found = augment.shift_and_flip(image.expand(1000, -1, -1, -1), 2, torch.Generator().manual_seed(0), mode="reflect")
    assert found.unique(dim=0).equal(expected.unique(dim=0))


def test_a_warp_never_reverses_time():
    ramps = torch.arange(40.0).view(1, 1, 40, 1).repeat(50, 1, 1, 1)
    assert (warp(ramps, torch.Generator().manual_seed(0)).diff(dim=2) >= -1e-4).all()
