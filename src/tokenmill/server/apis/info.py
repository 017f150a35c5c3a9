"""What the server says about itself: its models, tokenizer, health, load, version and API."""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from typing_extensions import TypedDict

from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.http.transport import documented, json_response
from tokenmill.server.telemetry.metrics import Metrics
from tokenmill.version import __version__

router = APIRouter()


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    """For an adapter, its base model."""
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Version(TypedDict):
    version: str


class Load(TypedDict):
    server_load: int


class AddedToken(TypedDict):
    content: str
    special: bool


class TokenizerInfo(TypedDict):
    """The keys are those of `tokenizer_config.json`."""

    tokenizer_class: str
    model_max_length: int
    chat_template: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    added_tokens_decoder: dict[int, AddedToken]


@router.get("/v1/models", responses=documented(ModelList))
async def list_models(served: Served) -> Response:
    """Every name that requests may give as `model`."""
    cards = [_card(served, name) for name in (*served.names, *served.adapters)]
    return json_response(ModelList(object="list", data=cards))


@router.get("/v1/models/{model:path}", responses=documented(ModelCard))
async def retrieve_model(model: str, served: Served) -> Response:
    """One of those names."""
    if not model:
        return await list_models(served)
    served.check_name(model)
    return json_response(_card(served, model))


@router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
@router.head("/health", include_in_schema=False)
@router.get("/health", response_class=Response, responses=documented(None))
async def health(served: Served) -> Response:
    """200, with no body, unless the engine has failed or is stuck in a step. Also at `/ping`."""
    await served.llm.check_health()
    return Response()


@router.get("/load", responses=documented(Load))
async def load(served: Served) -> Response:
    """How many sequences are being prepared, wait or run."""
    return json_response(Load(server_load=served.llm.num_unfinished))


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
async def metrics(request: Request) -> Response:
    """Counters, gauges and histograms in Prometheus's text format, under vLLM's names."""
    return PlainTextResponse(request.app.state.metrics.text(), media_type=Metrics.media_type)


@router.get("/version", responses=documented(Version))
async def version() -> Response:
    """The release of tokenmill."""
    return json_response(Version(version=__version__))


@router.get("/docs", include_in_schema=False)
def reference(request: Request) -> HTMLResponse:
    import jinja2

    source = files("tokenmill.server.apis").joinpath("reference.html").read_text("utf-8")
    return HTMLResponse(jinja2.Template(source, autoescape=True).render(request.app.openapi()))


def _card(served: ServedModel, name: str) -> ModelCard:
    adapter = served.adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "tokenmill",
        "root": adapter.path if adapter else served.llm.args.model,
        "parent": (adapter.base_model_name or served.names[0]) if adapter else None,
        "max_model_len": served.llm.model_config.max_model_len,
    }
