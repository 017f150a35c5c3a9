"""The routes as one ASGI application."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from tokenmill.server.errors import install_error_handlers
from tokenmill.server.routes import chat, completions, info, messages, responses, tokens
from tokenmill.server.served import ServedModel
from tokenmill.version import __version__


def build_app(served: ServedModel, allowed_origins: Sequence[str] = ()) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        version=__version__,
        description=(
            "OpenAI's and Anthropic's APIs, with vLLM's extra fields. In a request, null means "
            "absent, an unknown field is ignored, and a field that cannot be honoured gets a 400."
        ),
        # FastAPI's own pages load their scripts from other sites.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.served = served
    for api in (chat, completions, responses, messages, tokens, info):
        app.include_router(api.router)
    install_error_handlers(app)
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in allowed_origins],
            allow_methods=["*"],
            allow_headers=["*"],
        )
    return app
