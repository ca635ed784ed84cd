"""Write a run or any module as an ONNX file that has been checked, in float32 or in int8, with its script."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nago import targets
from nago.architecture.limits import BYTES, LATENCY, breach
from nago.core import files, machine, sizes, values
from nago.core.errors import ConfigError, announce, need, printable
from nago.data.batches import Batches
from nago.data.dataset import Dataset
from nago.data.formats.base import Source
from nago.data.split import Split
from nago.inference import graph as graphs
from nago.inference.evaluation import data_beside
from nago.inference.int8 import MOST_NOISE, noise, quantised
from nago.inference.latency import file_latency
from nago.inference.onnx_file import SUFFIX, OnnxFile, metadata, note_runs
from nago.models import exporter
from nago.models.modules import input_shape, target_of, working_copy
from nago.settings import Execution
from nago.targets.base import Moments
from nago.train.loop import outputs_for, scores_of
from nago.train.run import Provenance
from nago.train.storage import Runs, load_model

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_PARAMS = 500_000_000
"""An ONNX file holds at most 2 GiB."""
SCRIPT = Path(__file__).with_name("script.py")
_CHECKED, _CALIBRATED, _JUDGED, _FEWEST_UNSEEN = 6, 128, 500, 100
_MOST_LOSS = 0.01
NOT_QUANTISED = "No int8 form of the network loses less than a point in validation, so the file is float32."
_CPU = torch.device("cpu")
log = logging.getLogger(__name__)


class OverLimit(ConfigError):
    """The file would break a limit, and is not written."""


def _noted(model: nn.Module, name: str, count: int) -> tuple[Any, ...]:
    """In a module of the user's own, the name may be a buffer or a method that means something else."""
    found = getattr(model, name, ())
    return tuple(found) if isinstance(found, tuple | list) and len(found) == count else ()


@dataclass(frozen=True)
class Exporter:
    """`model` is a working copy. With `data`, real inputs check its files, and any test split scores them."""

    model: nn.Module
    shape: tuple[int, ...]
    data: Dataset | None
    path: Path

    @cached_property
    def _scaling(self) -> Moments | None:
        mean, std = (_noted(self.model, name, self.shape[0]) for name in ("mean", "std"))
        return (mean, std) if mean and std else None

    @property
    def _moments(self) -> Moments:
        return self._scaling or ((0,) * self.shape[0], (1,) * self.shape[0])

    def _standardised(self, split: Split, batch_size: int) -> list[Tensor]:
        assert self.data
        batches = Batches(split, self.data.image_size, *self._moments, _CPU).in_order(batch_size)
        return [inputs.contiguous() for inputs, _ in batches]

    @cached_property
    def _checked_on(self) -> Split | None:
        return self.data.train.divide(_CHECKED, seed=0)[0] if self.data else None

    @cached_property
    def _network(self) -> "ModelProto":
        real = self._standardised(self._checked_on, _CHECKED - 1) if self._checked_on else []
        return exporter.checked_graph(self.model, self.shape, [*real, *exporter.random_batches(self.shape)])

    def _file(self, network: "ModelProto") -> OnnxFile:
        import onnx

        provenances = Provenance.all_in(self.model)
        found = graphs.standalone(network, self._scaling, any(one.form.is_sound for one in provenances))
        found.producer_name = "nago"
        outputs = [size.dim_value for size in found.graph.output[0].type.tensor_type.shape.dim[1:]]
        names = _noted(self.model, "class_names", outputs[0]) if outputs else ()
        notes = metadata(names, self.shape, target_of(self.model), provenances)
        onnx.helper.set_model_props(found, notes)
        return OnnxFile(found.SerializeToString(), self.path)

    @cached_property
    def in_float(self) -> OnnxFile:
        """The very bytes that are written have been run, on inputs as a user gives them."""
        file = self._file(self._network)
        if file.is_sound:
            inputs = torch.cat(exporter.random_batches(file.raw_shape)) * torch.linspace(0, 1, file.raw_shape[1])
            raw = inputs.numpy()
        elif self.data and self._checked_on:
            inputs = torch.cat(self._standardised(self._checked_on, _CHECKED))
            raw = np.concatenate([batch for batch, _ in file.batches(self.data, self._checked_on)])
        else:
            inputs = torch.cat(exporter.random_batches(self.shape))
            mean, std = (np.reshape(one, (-1, *[1] * len(self.shape[1:]))) for one in self._moments)
            raw = inputs.numpy() * std + mean
        if fault := exporter.disagreement(lambda x: file(raw[: len(x)]).numpy(), self.model, [inputs[:1], inputs]):
            raise ConfigError(f"The {type(self.model).__name__} cannot be exported: {fault}.")
        return file

    def _for_int8(self) -> tuple[Split, Split]:
        """Training inputs to calibrate on, and others to judge by: as far as there are any, ones it has not seen."""
        assert self.data
        train = self.data.train
        trained = [one.seen.trained for one in Provenance.all_in(self.model) if one.seen]
        is_unseen = ~np.isin(train.keys, np.concatenate(trained)) if trained else np.zeros(len(train), bool)
        calibration, rest = train.divide(min(_CALIBRATED, -(-len(train) // 2)), seed=0)
        if _FEWEST_UNSEEN <= is_unseen.sum() < len(train):
            calibration, rest = train.pick(~is_unseen).divide(_CALIBRATED, seed=0)[0], train.pick(is_unseen)
        return calibration, (self.data.validation or rest or calibration).divide(_JUDGED, seed=0)[0]

    def in_int8(self) -> Iterator[tuple[OnnxFile, dict[str, int]]]:
        """Those forms that validate as the float32 file does, the narrowest first, each with its counts of layers."""
        data = self.data
        assert data
        calibration, judged = self._for_int8()

        def validated(file: OnnxFile) -> tuple[np.ndarray, float]:
            batches = list(file.outputs(data, judged))
            error = scores_of(batches, data, judged, _CPU).validation()["error"]
            return np.concatenate([outputs for outputs, _ in batches]), error

        exact, error = validated(self.in_float)
        batches = self._standardised(calibration, min(16, self.in_float.batch_size))
        for form in quantised(self._network, [batch.numpy() for batch in batches]):
            outputs, own = validated(file := self._file(form.graph))
            added = noise(outputs, exact)  # It shows a loss that a few easy inputs would hide.
            log.debug("%d layers in int8: error %.4f for %.4f, noise %.4f", form.integer, own, error, added)
            if own - error < max(_MOST_LOSS, 1.01 / len(judged)) and added <= MOST_NOISE:
                yield file, {"layers": form.layers, "int8_layers": form.integer}

    @cached_property
    def _decisions(self) -> np.ndarray | None:
        """PyTorch's, on the test split."""
        assert self.data and self.data.test
        batches = outputs_for(self.model, self.data, self.data.test, self._moments, Execution("cpu", "float32"))
        found = [self.data.kind.decisions(outputs) for outputs, _ in batches]
        return None if found[0] is None else torch.cat([one for one in found if one is not None]).numpy()

    def tested(self, file: OnnxFile) -> dict[str, Any]:
        """The file's own figures on the test split, and the share of it on which it decides as PyTorch does."""
        found = dict.fromkeys(["test_accuracy", targets.named(target_of(self.model)).headline, "agreement"])
        if not (data := self.data) or not data.test:
            return found
        batches = list(file.outputs(data, data.test))
        found |= {f"test_{key}": x for key, x in scores_of(batches, data, data.test, _CPU).summary().items()}
        if self._decisions is not None:
            own = np.asarray(data.kind.decisions(torch.cat([outputs for outputs, _ in batches])))
            found["agreement"] = float(np.equal(self._decisions, own).reshape(len(data.test), -1).all(1).mean())
        return found


def _costs(file: OnnxFile, limits: Mapping[str, float]) -> dict[str, Any]:
    return {BYTES: len(file.content), LATENCY: file_latency(file, limits.get(LATENCY))}


def write_export(
    model: nn.Module, shape: Sequence[int], path: Path, data: Dataset | None, int8: bool, limits: Mapping[str, float]
) -> dict[str, Any]:
    """The file's figures. With `int8`, those of the float32 file stand beside them. Raises OverLimit."""
    for module in "onnx", "onnxruntime":
        need(module, "Export", extra="onnx")
    if (params := sum(weight.numel() for weight in model.parameters())) > MAX_PARAMS:
        raise ConfigError(f"The network has {params:,} parameters, and an ONNX file holds {MAX_PARAMS:,}.")
    with working_copy(model, shape, "exported") as copy:
        exporter = Exporter(copy, tuple(shape), data, path)
        file = exporter.in_float
        found = _costs(file, limits) | {"int8": False}
        in_float = dict(found)
        for file, layers in exporter.in_int8() if int8 else ():
            found = _costs(file, limits) | {"int8": True, **layers}
            if not breach(found, limits):
                break
        if reason := breach(found, limits):
            remedy = "Give --int8, or raise" if not int8 and found[BYTES] > limits.get(BYTES, np.inf) else "Raise"
            raise OverLimit(f"The ONNX file is not written: its {reason}. {remedy} the limit.")
        found |= exporter.tested(file) | {"machine": machine.processor()}
        if found["int8"]:
            found["float32"] = {key: in_float[key] for key in (BYTES, LATENCY)} | exporter.tested(exporter.in_float)
    files.write_bytes(path, file.content)
    files.write_bytes(script_of(path), SCRIPT.read_bytes())
    note_runs(Provenance.all_in(model))
    return found


def script_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.py")


def described(found: Mapping[str, Any]) -> list[str]:
    """The figures of `write_export`, in sentences."""

    def of(file: Mapping[str, Any]) -> str:
        costs = f"has {file[BYTES]:,} bytes and takes {file[LATENCY]:.3g} ms for one input"
        target = next((one for one in targets.loaded() if file.get(one.headline) is not None), None)
        if not target:
            return f"{costs}."
        same = "" if file["agreement"] is None else f", and it decides as PyTorch does on {file['agreement']:.2%}"
        return f"{costs}. Its test {target.title} is {target.text(file[target.headline])}{same}."

    lines = [f"The {'int8' if found['int8'] else 'float32'} file {of(found)}"]
    if found["int8"]:
        lines.append(
            f"Of its {found['layers']} layers, {found['int8_layers']} compute in int8, and the others only store their "
            f"weights narrowly. In float32 it {of(found['float32'])}"
        )
    return [*lines, printable(f"Times are ONNX Runtime's on one thread of this machine: {found['machine']}.")]


def exported(
    run: Runs | nn.Module,
    output: str | os.PathLike[str],
    shape: Sequence[int] | None = None,
    int8: bool = False,
    limits: Any = None,
    dataset: Source | Dataset | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`export`, which gives the figures."""
    path = values.path("output", output)
    if path.is_dir() or path.suffix.lower() != SUFFIX:
        raise ConfigError(f"The output must be a file that ends in .onnx, but is {path}.")
    int8 = values.boolean("int8", int8)
    named = values.keywords("cost of a file", values.pairs("limit", limits or {}), [BYTES, LATENCY])
    limits = {cost: values.positive(f"The limit on {cost}", limit) for cost, limit in named.items()}
    model = run if isinstance(run, nn.Module) else load_model(run)
    shape = input_shape(model, shape)
    data = None
    try:
        if int8 or dataset is not None or model is not run:
            data = data_beside(model, sizes.of_shape(shape), dataset, **reading)
    except ConfigError as error:
        if int8 or dataset is not None:
            raise ConfigError(f"{'int8 is calibrated on training inputs. ' * int8}{error}") from error
        log.info("The file is checked on random inputs, and not scored. %s", error)
    found = write_export(model, shape, path, data, int8, limits)
    if int8 and not found["int8"]:
        log.warning(NOT_QUANTISED)
    return found


def export(
    run: Runs | nn.Module,
    output: str | os.PathLike[str],
    *,
    shape: Sequence[int] | None = None,
    int8: bool = False,
    limits: Mapping[str, float] | None = None,
    dataset: Source | Dataset | None = None,
    **reading: Any,
) -> Path:
    """Write a run, or any module as it is in evaluation mode, as an ONNX file, with a script that runs it beside it.

    No file is written that disagrees with PyTorch in ONNX Runtime, or breaks the `limits` on `bytes` or `latency`.
    Its input `images` is 8-bit pixels divided by 255, or other values as they were given, as NCHW or NCL. Its output
    `logits` holds numbers, in the data's units, if that is the target. `shape` is that of one input, by default the
    model's `input_shape`. `int8` calibrates on the training inputs of `dataset`, by default a run's own. If no int8
    form loses less than a point in validation, it warns and writes float32. `reading` is as in `evaluate`.
    """
    found = exported(run, output, shape, int8, limits, dataset, **reading)
    if "test_images" in found or found["int8"]:
        announce(described(found))
    return values.path("output", output)
