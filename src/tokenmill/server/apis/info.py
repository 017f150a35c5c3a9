"""What the server says about itself: its models, tokenizer, health, load and version."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from tokenmill.server.apis.common.listing import AllModels, ListedModel, ListedTask, ModelState
from tokenmill.server.apis.common.served import Served
from tokenmill.server.http.transport import documented, json_response
from tokenmill.server.telemetry.metrics import MEDIA_TYPE, metrics_text
from tokenmill.version import __version__

router = APIRouter()


class ModelCard(TypedDict):
    id: str
    """The name that requests give as `model`."""
    object: Literal["model"]
    created: int
    """When the server started, in seconds since 1970."""
    owned_by: str
    """Always `tokenmill`."""
    root: str
    """The hub name or path that it is loaded from."""
    parent: str | None
    """For an adapter, its base model."""
    max_model_len: int | None
    """Its context, in tokens. Null until the model's config has been read."""
    task: ListedTask | None
    """What it does, such as `generate`, `embed`, `score` or `transcribe`. Null likewise."""
    input_modalities: list[str] | None
    """`text`, and `image` if the model takes images; or `audio`. Null likewise."""
    state: ModelState
    """Whether it is in memory. A request that names it loads it."""
    pinned: bool
    """Whether it is never unloaded to make room."""
    error: str | None
    """Why it has failed."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    """Every served name of every model, and every adapter."""


class Version(TypedDict):
    version: str
    """Such as `0.1.0`."""


class Load(TypedDict):
    server_load: int
    """The sequences that are being prepared, wait or run."""


class AddedToken(TypedDict):
    content: str
    """The token's text."""
    special: bool
    """Whether `skip_special_tokens` leaves it out."""


class TokenizerInfo(TypedDict):
    """The keys are those of `tokenizer_config.json`."""

    tokenizer_class: str
    """The class with which Transformers would load it."""
    model_max_length: int
    """The model's context, in tokens."""
    chat_template: str | None
    """The Jinja source that is in use, if there is one."""
    bos_token: str | None
    """Begins a text."""
    eos_token: str | None
    """Ends a text or a reply."""
    pad_token: str | None
    """Pads a batch in training. This server never pads."""
    unk_token: str | None
    """Stands for text that the vocabulary lacks."""
    added_tokens_decoder: dict[int, AddedToken]
    """The tokens that were added to the vocabulary, by id."""


@router.get("/v1/models", responses=documented(ModelList))
async def list_models(models: AllModels) -> Response:
    """Every name that requests may give as `model`, with its state. It loads none."""
    cards = [_card(each, name) for each in models.listed for name in (*each.names, *each.adapters)]
    return json_response(ModelList(object="list", data=cards))


@router.get("/v1/models/{model:path}", responses=documented(ModelCard))
async def retrieve_model(
    model: Annotated[str, Path(description="A served name or an adapter.")], models: AllModels
) -> Response:
    """One of those names."""
    if not model:
        return await list_models(models)
    return json_response(_card(models.find(model), model))


@router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
@router.head("/health", include_in_schema=False)
@router.get("/health", response_class=Response, responses=documented(None))
async def health(request: Request, models: AllModels) -> Response:
    """200, with no body, unless the engine has failed or is stuck in a step. Also at `/ping`.

    With `--models` the body has each model's state, and only `?model=NAME` can give a 503.
    """
    states = await models.check_health(request.query_params.get("model"))
    return Response() if states is None else json_response({"models": states})


@router.get("/load", responses=documented(Load))
async def load(models: AllModels) -> Response:
    """How many sequences are being prepared, wait or run."""
    return json_response(Load(server_load=models.num_unfinished))


@router.get("/tokenizer_info", responses=documented(TokenizerInfo))
async def tokenizer_info(served: Served) -> Response:
    """The special tokens, and the chat template that is in use."""
    tokenizer = served.llm.tokenizer
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    info = TokenizerInfo(
        tokenizer_class="PreTrainedTokenizerFast",  # Transformers' class for any `tokenizer.json`.
        model_max_length=served.llm.model_config.max_model_len,
        chat_template=tokenizer.chat_template,
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        unk_token=tokenizer.special_tokens_map.get("unk_token"),
        added_tokens_decoder={
            id_: {"content": token.content, "special": token.special}
            for id_, token in added.items()
        },
    )
    return json_response(info)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(models: AllModels) -> Response:
    """Counters, gauges and histograms in Prometheus's text format, under vLLM's names."""
    return PlainTextResponse(metrics_text(models.collect()), media_type=MEDIA_TYPE)


@router.get("/version", responses=documented(Version))
async def version() -> Response:
    """The release of tokenmill."""
    return json_response(Version(version=__version__))


def _card(model: ListedModel, name: str) -> ModelCard:
    adapter, facts = model.adapters.get(name), model.facts
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "tokenmill",
        "root": adapter.path if adapter else model.args.model,
        "parent": (adapter.base_model_name or model.names[0]) if adapter else None,
        "max_model_len": facts.max_model_len if facts else None,
        "task": facts.task if facts else None,
        "input_modalities": facts.modalities if facts else None,
        "state": model.state,
        "pinned": model.pinned,
        "error": model.error,
    }
