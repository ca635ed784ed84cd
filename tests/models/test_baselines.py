import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import create_baseline
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nago
from nago.core.errors import ConfigError
from nago.models.baselines import find_model, list_baselines
from nago.models.blocks import Fused

CIFAR = (3, 32, 32)
OWN = ["speedrun", "resnet20"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def test_our_names_are_found_without_torch():
    code = "import sys, nago.models.baselines as b; print(b.find_model('ResNet-20'), 'torch' in sys.modules)"
    root = Path(nago.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split() == ["resnet20", "False"]


def test_names_are_listed_and_wrong_ones_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    *names, timm = [row["name"] for row in list_baselines()]
    assert {"speedrun", "resnet110", "resnet18"} <= set(names) and timm == "timm/NAME"
    assert [find_model(name).name for name in names] == names
    for name, message in [
        ("speedrnu", "Did you mean 'speedrun'"),
        ("timm/resnet18", "timm is not installed"),
        ("resnet10t", "timm is not installed"),
        ("timm/hf-hub:someone/model", "Give timm/NAME.TAG"),
        (None, "Unknown baseline"),
    ]:
        with pytest.raises(ConfigError, match=message):
            find_model(name)


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85), (110, 1.73)])
def test_resnets_have_the_published_sizes(depth, millions):
    assert round(parameters(create_baseline(f"resnet{depth}", CIFAR, 10)) / 1e6, 2) == millions


def test_speedrun_has_its_stated_costs():
    model = create_baseline("speedrun", CIFAR, 10).eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *CIFAR))
    assert (parameters(model), counter.get_total_flops()) == (211_714, 36_806_592)


def test_speedrun_whitens_and_can_be_rebuilt_without_the_images():
    images = torch.randn(100, 3, 8, 8).cumsum(3)
    model = create_baseline("speedrun", (3, 8, 8), 10, images, compile=True).eval()
    whitening = model.features[0]
    positive, negative = whitening(images).movedim(1, 0).flatten(1).chunk(2)
    torch.testing.assert_close(positive @ positive.T / positive.shape[1], torch.eye(12), atol=0.01, rtol=0)
    torch.testing.assert_close(negative, -positive)
    assert whitening.bias.requires_grad and not whitening.weight.requires_grad
    rebuilt = create_baseline("speedrun", (3, 8, 8), 10).eval()
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(images), model(images))


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (5, 9, 9), (3, 224, 224)])
def test_our_baselines_take_any_images(name, shape):
    images = torch.randn(2, *shape)
    with torch.autocast("cpu", torch.bfloat16):
        logits = create_baseline(name, shape, 7, images)(images)
    assert logits.shape == (2, 7) and logits.dtype == torch.float32 and logits.isfinite().all()


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_fused_training_equals_plain_training(name, compile):
    images = torch.randn(8, 3, 12, 12)
    fused = create_baseline(name, (3, 12, 12), 10, images, compile)
    plain = copy.deepcopy(fused)
    plain.tuned = False
    assert isinstance(fused.execution(images), Fused) and not isinstance(plain.execution(images), Fused)
    assert fused.is_compiled() == compile and not plain.is_compiled()
    results = []
    for model in fused, plain:
        logits = model(images)
        logits.square().mean().backward()
        results.append([logits, model.state_dict(), [weight.grad for weight in model.parameters()]])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", OWN)
@pytest.mark.filterwarnings("ignore")
def test_our_baselines_pickle_and_export(name):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    images = torch.randn(2, 1, 12, 12)
    model = create_baseline(name, (1, 12, 12), 4, images)
    model(images)
    file = io.BytesIO()
    torch.onnx.export(pickle.loads(pickle.dumps(model)).eval(), (images,), file, input_names=["x"], dynamo=False)
    [logits] = runtime.InferenceSession(file.getvalue()).run(None, {"x": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model.eval()(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18"])
def test_only_small_images_get_a_finer_stem(name):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    small = create_baseline(name, CIFAR, 10)
    assert parameters(small) == 11_173_962  # The usual ResNet-18 for CIFAR-10.
    assert small.conv1.stride == (1, 1) and isinstance(small.maxpool, nn.Identity)
    assert small.bn1.num_batches_tracked == 0
    large = create_baseline(name, (1, 65, 65), 10)
    assert large.conv1.weight.shape == (64, 1, 7, 7) and isinstance(large.maxpool, nn.MaxPool2d)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("googlenet", (1, 8, 8)),
        ("squeezenet1_0", (4, 28, 28)),
        ("mobilenet_v3_small", (1, 8, 8)),
        ("timm/test_vit", (1, 28, 28)),
        ("timm/test_convnext", (2, 8, 8)),
    ],
)
def test_library_models_train_on_small_images(name, shape):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    assert create_baseline(name, shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


def test_a_size_that_a_model_cannot_take_is_named():
    with pytest.raises(ConfigError, match=r"squeezenet1_1 .* 2x2 px"):
        create_baseline("squeezenet1_1", (3, 2, 2), 10)


def test_a_bare_name_is_timms_only_if_no_other_has_it():
    pytest.importorskip("timm")
    assert [find_model(name).name for name in ("resnet10t", "resnet18")] == ["timm/resnet10t", "resnet18"]
