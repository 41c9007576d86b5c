"""Puts the API together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.middleware import Middleware

from ..protocol.errors import ErrorEnvelope
from ..settings import Settings
from ..store.database import Database
from . import dashboard, files, fleet, inference, jobs, metrics, reader, results, webhooks
from .body_limits import BodyLimits
from .calls import Calls
from .dependencies import Service
from .guard import Guard, is_public
from .intake import Intake
from .replies import JsonReply, handle_errors
from .resuming import Resuming

ERROR_REPLY = {
    "description": "OpenAI's error envelope.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorEnvelope"}}},
}


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what the middleware and the error handlers do, which FastAPI cannot see in the routes."""
        document = super().openapi()
        components = document["components"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        envelope = ErrorEnvelope.model_json_schema(ref_template="#/components/schemas/{model}")
        components["schemas"].update(envelope.pop("$defs"), ErrorEnvelope=envelope)
        for name in ("HTTPValidationError", "ValidationError"):
            components["schemas"].pop(name, None)
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"] |= {"4XX": ERROR_REPLY, "503": ERROR_REPLY, "504": ERROR_REPLY}
                operation["security"] = [] if is_public(path) else [{"key": []}]
        return document


def create_app(settings: Settings) -> FastAPI:
    database = Database(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        intake = Intake(settings, database)
        app.state.service = Service(settings, database, intake, Calls(intake))
        yield
        intake.close()
        database.close()

    app = App(
        title="batchyard",
        version="1",
        summary="Batch inference for generation, embedding and reward models.",
        lifespan=lifespan,
        default_response_class=JsonReply,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(Guard, settings, database),
            Middleware(BodyLimits, settings),
            Middleware(Resuming),
        ],
        docs_url=None,  # both viewers load their scripts from another site
        redoc_url=None,
    )
    handle_errors(app)
    for module in (jobs, results, reader, files, webhooks, inference, fleet, metrics, dashboard):
        app.include_router(module.router)
    return app
