"""What the server says about itself: models, health, metrics, version and the API's reference."""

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


@router.head("/health", include_in_schema=False)
@router.get("/health", response_class=Response, responses=documented(None))
async def health(served: Served) -> Response:
    """200, with no body, unless the engine has failed or is stuck in a step."""
    await served.llm.check_health()
    return Response()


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
