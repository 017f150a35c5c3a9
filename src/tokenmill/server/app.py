"""The routes as one ASGI application."""

import dataclasses

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from tokenmill.server.apis import adapters, info, tokens, training
from tokenmill.server.apis.anthropic import route as anthropic
from tokenmill.server.apis.audio import route as audio
from tokenmill.server.apis.chat import route as chat
from tokenmill.server.apis.common.listing import Models
from tokenmill.server.apis.completions import route as completions
from tokenmill.server.apis.ollama import info as ollama_info
from tokenmill.server.apis.ollama import route as ollama
from tokenmill.server.apis.playground import route as playground
from tokenmill.server.apis.pooling import route as pooling
from tokenmill.server.apis.reference import route as reference
from tokenmill.server.apis.responses import route as responses
from tokenmill.server.apis.responses.store import ResponseStore
from tokenmill.server.http.errors import install_error_handlers
from tokenmill.server.http.middleware import ApiKeyCheck, Holds, QueuedBodies
from tokenmill.server.options import ServerOptions
from tokenmill.version import __version__


def build_app(models: Models, options: ServerOptions) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        version=__version__,
        description=(
            "OpenAI's, Anthropic's and Ollama's APIs, with vLLM's extra fields. In a request, "
            "null means absent, an unknown field is ignored, and a field that cannot be honoured "
            "gets a 400."
        ),
        # `reference` has these routes.
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    if all(model.facts and not model.facts.takes_images for model in models.listed):
        options = dataclasses.replace(options, max_body_image_bytes=0)
    app.state.models, app.state.options = models, options
    app.state.responses = ResponseStore(options.response_store_bytes)
    for api in (chat, completions, responses, anthropic, pooling, tokens, info, playground):
        app.include_router(api.router)
    app.include_router(responses.bodiless_router)
    app.include_router(reference.router)
    for router in (ollama.router, ollama_info.router, ollama_info.bodiless_router):
        app.include_router(router)
    app.include_router(audio.router)
    if options.allow_runtime_lora_updating:
        app.include_router(adapters.router)
    if options.allow_runtime_weight_updating:
        app.include_router(training.router)
        app.include_router(training.bodiless_router)
    install_error_handlers(app)
    app.add_middleware(Holds)
    app.add_middleware(QueuedBodies, limit=options.max_queued_body_bytes)
    if options.api_key:
        app.add_middleware(ApiKeyCheck, keys=options.api_key)
    if options.allowed_origins:  # This goes around the key's check, since a preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in options.allowed_origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    return app
