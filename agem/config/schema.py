"""Every setting, with its default and its bounds. docs/config.md says what each one does."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from agem.folder import locate
from agem.model.spec import DEFAULT_BACKBONE, Attention, Pooling
from agem.training.recipe import OWN_PHOTOS, Recipe

Rerank = Literal["none", "best", "paths", "qe", "dba", "diffusion", "geometry"]


def _location(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return locate(text if "://" in text else text.replace("\\", "/"))


def _weights(text: str) -> str:
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not text.endswith((".pth", ".pt", ".safetensors"))
    return text if is_hub_name and not Path(text).exists() else _location(text)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


Location = Annotated[str, AfterValidator(_location)]
Share = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(ge=0.1, le=2)]
Count = Annotated[int, Field(ge=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class IngestConfig(Section):
    inventory: Location | None = None
    max_removed: Share = 0.3


class ModelConfig(Section):
    backbone: str = DEFAULT_BACKBONE
    weights: Annotated[str, AfterValidator(_weights)] | None = None
    registered: str | None = None
    pooling: Pooling = "attention"
    attention: Attention = "full"
    p: float = Field(default=3.0, ge=1, le=10)
    checkpoint_whitening: bool = True


class ExtractConfig(Section):
    size: int | None = Field(default=None, ge=32, le=4096)
    scales: Annotated[tuple[Scale, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None
    step: int = Field(default=1, ge=1, le=128)
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    compile: bool = False
    batch_size: Count = 32
    readers: int = Field(default=32, ge=1, le=512)
    shard_size: Count = 1024


class WhitenConfig(Section):
    method: Literal["auto", "none", "pca", "learned"] = "auto"
    strength: Share = 0.5
    shrinkage: float = Field(default=1.0, ge=0)
    dimensions: Count | None = None
    sample: int = Field(default=20_000, ge=2)
    data: Location | None = None
    validation: Location | None = None

    @model_validator(mode="after")
    def _method_fits(self) -> Self:
        if self.method == "none" and self.dimensions:
            raise ValueError("dimensions needs a method other than none")
        if self.method == "learned" and not self.data:
            raise ValueError("method learned needs data, a labelled set of matching photos")
        return self


class IndexConfig(Section):
    recall: Share = 0.95
    memory_gb: float = Field(default=8.0, gt=0)
    exact_below: Count = 20_000
    factory: str | None = None
    nprobe: Count | None = None
    shard_size: Count = 500_000


class SearchConfig(Section):
    rerank: Rerank = "none"


class EvaluateConfig(Section):
    datasets: Annotated[tuple[Location, ...], BeforeValidator(_listed)] = ()
    distractors: Literal["collection"] | Location | None = None
    partial: bool = False
    probes: int = Field(default=16, ge=1, le=1000)


class GateConfig(Section):
    min_map: Share = 0.0
    max_map_drop: Share = 0.02
    min_view_map: Share = 0.0
    max_view_drop: Share = 0.05
    min_recall: Share = 0.9


class ComputeConfig(Section):
    runner: Literal["local", "ray"] = "local"
    address: str = "auto"
    cpus_per_task: Count = 1


class ServeConfig(Section):
    cron: str = "0 2 * * *"
    timezone: str = "UTC"
    watch: bool = True
    debounce_seconds: int = Field(default=10, ge=1)
    poll_seconds: float = Field(default=20.0, gt=0)


class Config(Section):
    ingest: IngestConfig = IngestConfig()
    model: ModelConfig = ModelConfig()
    train: Recipe = Recipe()
    extract: ExtractConfig = ExtractConfig()
    whiten: WhitenConfig = WhitenConfig()
    index: IndexConfig = IndexConfig()
    search: SearchConfig = SearchConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    gate: GateConfig = GateConfig()
    compute: ComputeConfig = ComputeConfig()
    serve: ServeConfig = ServeConfig()

    @field_validator("train")
    @classmethod
    def _locate_training_data(cls, recipe: Recipe) -> Recipe:
        return recipe if recipe.data in (None, OWN_PHOTOS) else replace(recipe, data=_location(str(recipe.data)))

    @model_validator(mode="after")
    def _nothing_is_chosen_on_a_benchmark(self) -> Self:
        uses = {"whiten.validation": self.whiten.validation, "train.data": self.train.data}
        if self.whiten.method == "learned":
            uses["whiten.data"] = self.whiten.data
        for name, location in uses.items():
            if location in self.evaluate.datasets:
                raise ValueError(f"{name} is also a benchmark, whose score would then mean nothing")
        return self


# What a rollback restores and pins.
PINNED_SECTIONS = ("model", "train", "extract", "whiten", "index")
