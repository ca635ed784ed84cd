"""The baselines' names. Those of torchvision and timm are looked up only when ours do not match."""

import importlib.util

from nago import values
from nago.errors import ConfigError, show, unknown

SPEEDRUN = "speedrun"
INCEPTION_TIME = "inceptiontime"
RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}
TIMM = "timm/"
_OWN = {
    SPEEDRUN: "Six convolutions behind a whitening layer, after Jordan's CIFAR-10 speed runs (2024). Also for signals.",
    **{name: f"CIFAR's ResNet of {depth} layers (He et al., 2016)." for name, depth in RESNET_DEPTHS.items()},
    INCEPTION_TIME: "For signals: one network of InceptionTime's five (Ismail Fawaz et al., 2020).",
}
_NO_TIMM = "timm is not installed. For its models, run: pip install timm"


def _has_timm() -> bool:
    return importlib.util.find_spec("timm") is not None


def _torchvision_names() -> list[str]:
    from torchvision import models

    return list(models.list_models(models))


def _timm_names() -> list[str]:
    import timm

    return list(timm.list_models())


def find_baseline(name: str) -> str:
    """The canonical name of a baseline. A bare name is ours, or else torchvision's, or else timm's."""
    if found := values.find(name, _OWN):
        return found
    if isinstance(name, str):
        if name.lower().removeprefix(TIMM).startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            raise ConfigError(
                f"The baseline {show(name)} names a stored model, but baselines are never downloaded or loaded. "
                "Name its architecture, such as timm/resnet50."
            )
        if name.lower().startswith(TIMM):
            return _find_in_timm(name)
    known = [*_OWN, *_torchvision_names()]
    if found := values.find(name, known):
        return found
    if not _has_timm():
        raise unknown("baseline", name, known, _NO_TIMM)
    if found := values.find(name, _timm_names()):
        return TIMM + found
    raise unknown("baseline", name, known, "timm's models are named timm/NAME.")


def _find_in_timm(name: str) -> str:
    if not _has_timm():
        raise ConfigError(f"The baseline {show(name)} cannot be built: {_NO_TIMM}")
    return TIMM + values.choice("timm model", name[len(TIMM) :], _timm_names(), "timm.list_models() gives them all.")


def list_baselines() -> list[dict[str, str]]:
    """The `name` and `summary` of each baseline. timm's models share one row."""
    summaries = _OWN | dict.fromkeys(_torchvision_names(), "torchvision's, with a finer stem for small images.")
    summaries[f"{TIMM}NAME"] = "Any model of timm, with a finer stem for small images." if _has_timm() else _NO_TIMM
    return [{"name": name, "summary": summary} for name, summary in summaries.items()]
