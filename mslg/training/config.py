"""Training settings, merged from a preset, a TOML file and command-line overrides, in increasing priority."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from mslg.data.augment import AugmentConfig, Probability
from mslg.data.mosaic import MosaicConfig
from mslg.errors import MslgError, format_validation_error
from mslg.models.config import DetectorConfig, ModelConfig
from mslg.rerank import SIGMA
from mslg.tables import read_toml

PRESETS = Path(__file__).parent / "presets"


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LossConfig(_StrictModel):
    """Weights and parameters of the embedder's loss terms. A weight of 0 disables its term."""

    scale: NonNegativeFloat = 0  # multiplies the L2-normalised classifier input; 0 disables normalisation
    margin: NonNegativeFloat = 0  # a positive value selects AM-softmax
    smoothing: Probability = 0
    triplet: NonNegativeFloat = 0
    sft: NonNegativeFloat = 1
    sigma: PositiveFloat = SIGMA
    adversary: NonNegativeFloat = 1.4
    distillation: NonNegativeFloat = 33

    @model_validator(mode="after")
    def _validate_margin(self) -> "LossConfig":
        if self.margin and not self.scale:
            raise ValueError(f"loss.margin={self.margin} applies to scaled cosines, so set loss.scale too, as in 15")
        return self


class OptimiserConfig(_StrictModel):
    """The optimiser, its learning rates and their schedule."""

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    rate: PositiveFloat = 0.1
    backbone_rate: NonNegativeFloat = 0.01
    adversary_rate: NonNegativeFloat = 0
    muon_step: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 5e-4
    clip_norm: PositiveFloat = 20
    schedule: Literal["steps", "linear"] = "steps"
    step_epochs: PositiveInt = 20
    warm_up: float = Field(0, ge=0, lt=1)
    freeze_stem: bool = False


class RunConfig(_StrictModel):
    """The training loop's settings, which are common to the embedder and the detector."""

    optimiser: OptimiserConfig = OptimiserConfig()
    init: str = "imagenet"  # or "random", "bundled", or the path of a checkpoint or bundle
    epochs: PositiveInt = 70
    max_steps: PositiveInt | None = None
    holdout: float = Field(0.05, ge=0, lt=1)
    patience: int = Field(25, ge=0)
    seed: int = Field(0, ge=0)
    mixed_precision: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    save_every_s: NonNegativeFloat = 120


class EmbedderTraining(RunConfig):
    task: Literal["embedder"] = "embedder"
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentConfig = AugmentConfig()
    teacher: str = ""
    unlabelled: tuple[str, ...] = ()  # directories and videos whose person crops the teacher embeds
    batch_people: int = Field(8, ge=0)  # 0 treats every data set as unlabelled
    batch_images: int = Field(4, ge=2)
    batch_unlabelled: PositiveInt = 32
    batch_remixes: int = Field(0, ge=0)
    remixes: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _validate_batch_people(self) -> "EmbedderTraining":
        if self.batch_people == 1:
            raise ValueError("batch_people must be at least 2, or 0 for footage without labels: got 1")
        return self


class DetectorTraining(RunConfig):
    task: Literal["detector"] = "detector"
    model: DetectorConfig = DetectorConfig()
    mosaic: MosaicConfig = MosaicConfig()
    annotations: bool = True  # whether a set's own boxes, where it has any, replace the teachers
    person_classes: tuple[str, ...] = ()  # the annotations' classes that are people; if empty, the usual names
    teachers: tuple[str, ...] = Field(("facebook/detr-resnet-50",), min_length=1)
    teacher_tiles: int = Field(2, ge=1, le=8)  # per side; 1 disables tiling
    batch_mosaics: PositiveInt = 12
    held_out_sets: tuple[str, ...] = ()  # if empty, the last `holdout` fraction of every set is held out
    empty_sets: tuple[str, ...] = ()  # sets that contain no people; they are not sent to the teachers


TrainConfig = EmbedderTraining | DetectorTraining


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_config(
    preset: str = "edge", file: Path | None = None, overrides: Sequence[str] = (), **values: object
) -> TrainConfig:
    """Return validated training settings. Each argument takes priority over those before it.

    Args:
        preset: A name from `list_presets`.
        file: A TOML file of settings.
        overrides: `key=value` strings, such as `loss.sft=0`.
        values: Top-level settings. Those that are None are ignored.
    """
    if preset not in list_presets():
        raise MslgError(f"There is no preset {preset!r}. Choose one of: {', '.join(list_presets())}.")
    user_settings: dict[str, Any] = {}
    for updates in (read_toml(file) if file else {}, *map(_parse_override, overrides)):
        _merge_settings(user_settings, updates)
    _merge_settings(user_settings, {key: value for key, value in values.items() if value is not None})
    settings = read_toml(PRESETS / f"{preset}.toml")
    if _get_architecture(user_settings) not in (None, _get_architecture(settings)):
        settings.get("model", {}).pop("blocks", None)  # it describes the preset's own backbone
    _merge_settings(settings, user_settings)
    if (task := settings.get("task", "embedder")) not in ("embedder", "detector"):
        raise MslgError(f"{file or 'Settings'}: task must be 'embedder' or 'detector': got {task!r}.")
    config_class = DetectorTraining if task == "detector" else EmbedderTraining
    if config_class is EmbedderTraining and (teachers := settings.pop("teachers", None)):
        if len(teachers) > 1:
            raise MslgError(f"The embedder takes one teacher, but got {len(teachers)}. Give --teacher once.")
        settings["teacher"] = teachers[0]
    try:
        return config_class.model_validate(settings)
    except ValidationError as error:
        raise MslgError(
            f"{file or 'Settings'}: {format_validation_error(error)}. docs/training.md lists the keys."
        ) from error


def _get_architecture(settings: dict[str, Any]) -> str | None:
    """Return `model.backbone` without the tag that names its pretrained weights, or None if it is not set."""
    model = settings.get("model")
    return str(model["backbone"]).partition(".")[0] if isinstance(model, dict) and "backbone" in model else None


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, value = override.partition("=")
    if not separator:
        raise MslgError(f"--set {override}: write key=value, as in loss.sft=0.")
    parsed: Any
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except ValueError:
        parsed = value  # a string whose quotes the shell removed
    for name in reversed(key.strip().split(".")):
        parsed = {name: parsed}
    return parsed


def _merge_settings(settings: dict[str, Any], updates: dict[str, Any]) -> None:
    for key, value in updates.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _merge_settings(settings[key], value)
        else:
            settings[key] = value
