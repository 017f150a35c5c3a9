"""What the server says about itself: models, health, version and the API's reference."""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from typing_extensions import TypedDict

from tokenmill.server.served import Served, ServedModel
from tokenmill.server.transport import described, json_response
from tokenmill.version import __version__

router = APIRouter()


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Version(TypedDict):
    version: str


@router.get("/v1/models", responses=described(ModelList))
async def list_models(served: Served) -> Response:
    """Every name that requests may give as `model`."""
    return json_response(ModelList(object="list", data=[_card(served, n) for n in served.names]))


@router.get("/v1/models/{model:path}", responses=described(ModelCard))
async def retrieve_model(model: str, served: Served) -> Response:
    """One of those names."""
    if not model:
        return await list_models(served)
    served.check_name(model)
    return json_response(_card(served, model))


@router.get("/health", response_class=Response, responses=described(None))
async def health(served: Served) -> Response:
    """200, with no body, for as long as the engine runs."""
    await served.llm.check_health()
    return Response()


@router.get("/version", responses=described(Version))
async def version() -> Response:
    """The release of tokenmill."""
    return json_response(Version(version=__version__))


@router.get("/docs", include_in_schema=False)
def reference(request: Request) -> HTMLResponse:
    import jinja2

    source = files("tokenmill.server").joinpath("reference.html").read_text("utf-8")
    return HTMLResponse(jinja2.Template(source, autoescape=True).render(request.app.openapi()))


def _card(served: ServedModel, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "tokenmill",
        "root": served.llm.args.model,
        "max_model_len": served.llm.model_config.max_model_len,
    }
