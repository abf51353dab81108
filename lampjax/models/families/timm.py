"""timm's plain ResNets. They load as `ResNet`, and are saved in the format of transformers."""

from typing import Any

from lampjax.models.families.resnet import ResNet
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, under

_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet26": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}


def _read(config: Config) -> dict[str, Any]:
    name = config.get("architecture")
    if name not in list(_DEPTHS):
        raise ValueError(
            f"{config.where} is for timm's {name!r}, a family that lampjax does not support. Of "
            f"timm's, it supports {', '.join(_DEPTHS)}."
        )
    bottleneck = name not in ("resnet18", "resnet34")
    widths = [(256 if bottleneck else 64) * 2**stage for stage in range(4)]
    return {"depths": _DEPTHS[name], "widths": widths, "bottleneck": bottleneck}


def labels(config: Config) -> int | list[str]:
    return config.get("label_names") or config.size("num_classes", 1000)


_BLOCK = {"shortcut.conv": "downsample.0", "shortcut.norm": "downsample.1"} | {
    f"layers.{i}.{ours}": f"{theirs}{i + 1}"
    for i in range(3)
    for ours, theirs in (("conv", "conv"), ("norm", "bn"))
}
_STAGES = (under(f"stages.{i}.*", f"layer{i + 1}.*", _BLOCK) for i in range(4))
FAMILY = Family(
    "timm",
    ResNet,
    options=[options.Option(_read, lambda given: {}), options.fixed("global_pool", "avg")],
    names={"stem.conv": "conv1", "stem.norm": "bn1"}
    | {k: x for s in _STAGES for k, x in s.items()},
    architectures={"classify": Architecture("", {"head": "fc"}), "features": Architecture("")},
    harmless="label_descriptions label_names num_classes num_features pretrained_cfg",
    spare=["*.num_batches_tracked"],
)
