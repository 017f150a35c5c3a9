"""Ollama's routes that describe the models. None of them loads one."""

import hashlib
import time

from fastapi import APIRouter, Response

from tokenmill.frontend.types.reasoning import reasoning_format
from tokenmill.server.apis.common.listing import AllModels, ListedModel, Models
from tokenmill.server.apis.info import Version
from tokenmill.server.apis.ollama.schema import (
    Details,
    RunningModel,
    RunningModels,
    Shown,
    ShowRequest,
    Tag,
    Tags,
)
from tokenmill.server.apis.ollama.writer import timestamp
from tokenmill.server.http.errors import OllamaError
from tokenmill.server.http.transport import JsonRoute, documented, json_response
from tokenmill.version import __version__

router = APIRouter(route_class=JsonRoute)
bodiless_router = APIRouter()

_FOREVER_SECONDS = 100 * 365 * 86400
_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "vocab_size": "vocab_size",
}


def served_name(models: Models, requested: str) -> str:
    """To Ollama, a name without a tag has the tag `latest`, and some clients add it."""
    return (
        requested if models.owner_of(requested) else requested.removesuffix(":latest") or requested
    )


@bodiless_router.get("/api/version", responses=documented(Version, OllamaError))
async def ollama_version() -> Response:
    """The release of tokenmill."""
    return json_response(Version(version=__version__))


@bodiless_router.get("/api/tags", responses=documented(Tags, OllamaError))
async def ollama_tags(models: AllModels) -> Response:
    """Every name that requests may give as `model`."""
    tags = [_tag(each, name) for each in models.listed for name in (*each.names, *each.adapters)]
    return json_response(Tags(models=tags))


@bodiless_router.get("/api/ps", responses=documented(RunningModels, OllamaError))
async def ollama_ps(models: AllModels) -> Response:
    """The models that are loaded."""
    running: list[RunningModel] = []
    for model in models.listed:
        if model.state == "loaded" and model.facts:
            size = model.memory_bytes or model.facts.stored_bytes
            running.append(
                {
                    **_tag(model, model.names[0]),
                    "size": size,
                    "size_vram": 0 if model.is_on_cpu else size,
                    "expires_at": timestamp(
                        time.time() + min(model.seconds_left, _FOREVER_SECONDS)
                    ),
                    "context_length": model.facts.max_model_len,
                }
            )
    return json_response(RunningModels(models=running))


@router.post("/api/show", responses=documented(Shown, OllamaError))
async def ollama_show(body: ShowRequest, models: AllModels) -> Response:
    """A model's shape and capabilities. Its template is known once it has been loaded."""
    model = models.find(served_name(models, body.model))
    details, facts = _details(model), model.facts
    family, info = details["family"], dict[str, object]()
    if facts:
        text = facts.config.get("text_config")
        config = text if isinstance(text, dict) else facts.config
        info = {
            "general.architecture": family,
            "general.parameter_count": facts.num_parameters,
            f"{family}.context_length": facts.max_model_len,
            **{
                f"{family}.{key}": config[own] for key, own in _CONFIG_KEYS.items() if own in config
            },
        }
    shown = Shown(
        modified_at=timestamp(model.created),
        template=(facts and facts.chat_template) or "",
        details=details,
        model_info=info,
        capabilities=_capabilities(model),
    )
    return json_response(shown)


def _capabilities(model: ListedModel) -> list[str]:
    if (facts := model.facts) is None:
        return []
    generates, template = facts.task == "generate", facts.chat_template or ""
    has = {
        "completion": generates,
        "embedding": facts.task == "embed",
        "tools": generates,  # A template that lacks them is given them in the prompt.
        "thinking": generates and reasoning_format(model.options.reasoning_parser, template),
        "vision": facts.takes_images,
    }
    return [name for name, is_so in has.items() if is_so]


def _tag(model: ListedModel, name: str) -> Tag:
    adapter, args = model.adapters.get(name), model.args
    identity = (
        model.names[0],
        args.model,
        args.revision,
        args.quantization,
        adapter and adapter.path,
    )
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(model.created),
        "size": model.facts.stored_bytes if model.facts else 0,
        "digest": hashlib.sha256(repr(identity).encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ListedModel) -> Details:
    facts = model.facts
    family, count = (
        (str(facts.config.get("model_type", "")), facts.num_parameters) if facts else ("", 0)
    )
    return {
        "parent_model": "",
        "format": ("gguf" if facts.is_gguf else "safetensors") if facts else "",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": model.args.quantization or "",
    }
