"""Layering the user's choices into a config."""

import difflib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from agem.config.schema import Config
from agem.errors import ReadError, UsageError
from agem.folder import locate, read_text
from agem.privacy import conceal, redact

Settings = dict[str, Any]

# A preset describes the descriptor. Benchmarks, the gate and the rest stay as the store has them.
_RESET_BY_PRESET = {"model": None, "extract": ("size", "scales", "step"), "whiten": None, "search": None}


class Choices(BaseModel):
    """What the user typed. It holds no credential, so it can be a Prefect parameter."""

    preset: str | None = None
    file: str | None = None
    overrides: list[str] = []

    @classmethod
    def typed(cls, preset: str | None, file: str | None, overrides: list[str] | None) -> "Choices":
        return cls(preset=preset, file=file and locate(file), overrides=list(map(_concealed, overrides or [])))

    def resolve(self, remembered: Mapping[str, Any] | None = None) -> Config:
        """A file is a whole config. A preset and overrides change the one that the store remembers."""
        written = _parse(_read(self.file), self.file) if self.file else {}
        preset = written.pop("preset", None)
        settings = {} if self.file else dict(remembered or {})
        if self.preset:  # typed, so it outranks the file
            settings = _merge(_without_descriptor(_merge(settings, written)), _preset(self.preset))
        else:
            settings = _merge(_merge(settings, _preset(preset) if preset else {}), written)
        overrides: Settings = {}
        for override in self.overrides:
            overrides = _merge(overrides, _parse_override(override))
        return validate(_merge(settings, _with_stale_keys_cleared(overrides, settings)))


def validate(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UsageError(redact("bad config: " + "; ".join(map(_explain, error.errors())))) from None


def preset_names() -> list[str]:
    folder = resources.files("agem") / "configs" / "presets"
    return sorted(file.name.removesuffix(".yaml") for file in folder.iterdir())


def _preset(name: object) -> Settings:
    if name not in preset_names():
        raise UsageError(f"there is no preset {name}; choose from {', '.join(preset_names())}")
    return _parse((resources.files("agem") / "configs" / "presets" / f"{name}.yaml").read_text(), str(name))


def _without_descriptor(settings: Settings) -> Settings:
    kept = dict(settings)
    for section, keys in _RESET_BY_PRESET.items():
        values = kept.pop(section, None)
        if keys and isinstance(values, dict):
            kept[section] = {key: value for key, value in values.items() if key not in keys}
    return kept


def _with_stale_keys_cleared(overrides: Settings, settings: Settings) -> Settings:
    """A remembered model must not outrank the backbone or weights that were just typed."""
    typed, before = overrides.get("model", {}), settings.get("model") or {}
    stale: Settings = {}
    if typed.keys() & {"backbone", "weights"}:
        stale["registered"] = None
    if "backbone" in typed and isinstance(before, dict) and typed["backbone"] != before.get("backbone"):
        stale["weights"] = None
    return _merge({"model": stale}, overrides)


def _read(file: str) -> str:
    try:
        return read_text(file)
    except ReadError as error:
        raise UsageError(str(error)) from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:  # YAML would silently keep the last
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# Scalars other than null stay text for pydantic to convert: YAML reads 0123 as 83 and `no` as false.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _load(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"bad YAML in {origin}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"bad YAML in {origin}: it holds a control character") from None


def _parse(text: str, origin: str) -> Settings:
    settings = _load(text, origin)
    if not isinstance(settings, dict):
        raise UsageError(f"bad config: {origin} must hold sections, such as `model:`")
    return {section: values for section, values in settings.items() if values is not None}


def _parse_override(override: str) -> Settings:
    name, equals, text = override.partition("=")
    section, dot, key = name.strip().partition(".")
    if not (equals and dot):
        raise UsageError(redact(f"--set takes section.key=value, not {override}"))
    structured = text.strip() in ("", "null") or text.lstrip().startswith(("[", '"', "'"))
    return {section: {key: _load(text, f"--set {name}") if structured else text}}


def _concealed(override: str) -> str:
    if "://" not in override:
        return override
    ((section, values),) = _parse_override(override).items()
    ((key, value),) = values.items()
    public = (
        [conceal(str(item).rstrip("/")) for item in value] if isinstance(value, list) else conceal(value.rstrip("/"))
    )
    return f"{section}.{key}={public}"


def _merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> Settings:
    merged = dict(base)
    for key, value in top.items():
        below = merged.get(key)
        merged[key] = _merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


def _explain(problem: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        sections = Config().model_dump()
        known = [*sections, *(f"{section}.{key}" for section, values in sections.items() for key in values)]
        close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8)
        return f"unknown key {name}" + (f" (did you mean {close[0]}?)" if close else "")
    message = problem["msg"].removeprefix("Value error, ")
    return f"{name}: {message}" if name else message
