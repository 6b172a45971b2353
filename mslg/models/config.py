"""Network architecture settings, which are stored in every checkpoint."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_serializer

Gate = Literal["released", "paper"]
HeadLayer = Literal["linear", "bn", "relu"]
# A checkpoint's hash covers its serialised configuration, and galleries record that hash. These fields are omitted at
# their defaults, so that exporting a checkpoint that predates them preserves its hash.
_OPTIONAL_FIELDS = ("head", "gem_power", "ibn", "non_local", "ceil_pool")


class ModelConfig(BaseModel):
    """The embedder's architecture. docs/training.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    kind: ClassVar[str] = "embedder"

    backbone: str = Field("resnet50.tv_in1k", pattern=r"^[\w.]+$")
    blocks: tuple[PositiveInt, ...] | None = Field(None, min_length=3, max_length=4)
    last_stride: Literal[1, 2] = 2
    input_size: tuple[PositiveInt, PositiveInt] = (288, 144)
    input_norm: Literal["imagenet", "instance"] = "imagenet"
    orders: tuple[PositiveInt, ...] = (1, 2, 3, 4, 5, 6)
    gate: Gate = "released"
    neck_width: int = Field(0, ge=0)
    stripes: PositiveInt = 1
    join_stripes: bool = False
    embedding_size: PositiveInt = 256
    mirror: bool = False
    head: tuple[HeadLayer, ...] = ("linear", "bn")
    gem_power: float = Field(1, gt=0, allow_inf_nan=False)
    ibn: bool = False
    non_local: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, 0, 0, 0)
    ceil_pool: bool = False

    @model_serializer(mode="wrap")
    def _omit_optional_defaults(self, serialise: Callable[["ModelConfig"], dict[str, Any]]) -> dict[str, Any]:
        omitted = {key for key in _OPTIONAL_FIELDS if getattr(self, key) == ModelConfig.model_fields[key].default}
        return {key: value for key, value in serialise(self).items() if key not in omitted}

    @property
    def branches(self) -> int:
        return max(len(self.orders), 1)

    @property
    def parts(self) -> int:
        """The number of embeddings per branch."""
        return 1 if self.join_stripes else self.stripes

    @property
    def descriptor_size(self) -> int:
        """The length of the network's output, which concatenates the embeddings of all branches and parts."""
        return self.branches * self.parts * self.embedding_size


class DetectorConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    kind: ClassVar[str] = "detector"

    backbone: str = Field("mobilenetv4_conv_small.e2400_r224_in1k", pattern=r"^mobilenetv4_conv_[\w.]+$")
    neck_width: PositiveInt = 64
    head_width: PositiveInt = 48
