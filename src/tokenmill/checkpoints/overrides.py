"""`hf_overrides`: values that replace those of a model's config."""

from collections.abc import Mapping

from tokenmill.config.json import Json, JsonObject

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
"""Transformers 4 writes these at the top of a config, and Transformers 5 in `rope_parameters`."""


def overridden(config: JsonObject, overrides: JsonObject, *, deep: bool = False) -> JsonObject:
    """As in vLLM, an object replaces the config's own, but `text_config` is merged at any depth."""
    result = _with_rope_spelt_as(_without_hiding_rope(config, overrides), overrides)
    for key, value in overrides.items():
        own, merges = result.get(key), deep or key == "text_config"
        if merges and isinstance(value, Mapping) and isinstance(own, Mapping):
            result[key] = overridden(own, value, deep=True)
        else:
            result[key] = value
    return result


def _without_hiding_rope(config: JsonObject, overrides: JsonObject) -> JsonObject:
    """Where each kind of layer has its own settings, plain ones stand for `full_attention`'s."""
    by_kind = config.get("rope_parameters")
    if not isinstance(by_kind, dict) or not isinstance(full := by_kind.get("full_attention"), dict):
        return config
    kept = {
        key: value
        for key, value in full.items()
        if (key if key in _ROPE_BASICS else "rope_scaling") not in overrides
    }
    return {**config, "rope_parameters": by_kind | {"full_attention": kept}}


def _with_rope_spelt_as(config: JsonObject, overrides: JsonObject) -> dict[str, Json]:
    """Moves the rotary settings to where an override in either spelling replaces them.

    Otherwise the other spelling could hide the override, or a new scaling drop the model's base.
    """
    sections = [own for key in _ROPE_SECTIONS if isinstance(own := config.get(key), dict) and own]
    is_per_layer = any(isinstance(value, dict) for own in sections for value in own.values())
    if not sections or is_per_layer or overrides.keys().isdisjoint(_ROPE_SECTIONS + _ROPE_BASICS):
        return dict(config)
    scaling = dict(sections[0])
    basics = {key: scaling.pop(key) for key in _ROPE_BASICS if key in scaling}
    others = {key: value for key, value in config.items() if key not in _ROPE_SECTIONS}
    name = next((key for key in _ROPE_SECTIONS if key in overrides), _ROPE_SECTIONS[0])
    return {**others, **basics, name: scaling}
