"""The FastAPI application: routes, origin checks and error responses. See docs/serve.md."""

import codecs
from typing import Any
from urllib.parse import urlsplit

import fastapi
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from grounding_jax.api.grounder import Grounder
from grounding_jax.errors import GroundingError
from grounding_jax.few_shot import exemplars
from grounding_jax.io import validation
from grounding_jax.server import samples
from grounding_jax.server.queries import (
    MAX_EXEMPLARS,
    ExemplarError,
    FindRequest,
    GroundRequest,
    TopK,
)
from grounding_jax.server.service import GroundingService, get_segmenter_download_megabytes
from grounding_jax.visualization import pages

MAX_IMAGE_BYTES = 64_000_000
_MAX_QUERY_BYTES = 64_000
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def create_app(grounder: Grounder, *, loopback: bool = True) -> fastapi.FastAPI:
    """Creates the application.

    Args:
        grounder: Handles the queries.
        loopback: Whether to reject requests whose host name is not a loopback name.

    Returns:
        The FastAPI application, with its own scene cache.
    """

    def check_origin(request: Request) -> None:
        """Rejects cross-origin requests from other sites open in the user's browser."""
        if loopback and request.url.hostname not in _LOOPBACK_HOSTS:
            raise HTTPException(403, "this server answers only to the name localhost")
        origin = request.headers.get("origin")
        if origin and urlsplit(origin).netloc != request.headers.get("host"):
            raise HTTPException(403, "requests from other sites are refused")

    # FastAPI's built-in documentation pages would load scripts from another site.
    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(check_origin)])
    service = GroundingService(grounder)
    for error_type in (GroundingError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _build_error_response)

    @app.get("/")
    def get_index_page() -> HTMLResponse:
        script_data: dict[str, float] = {
            "max_bytes": MAX_IMAGE_BYTES,
            "mask_megabytes": get_segmenter_download_megabytes(),
            "max_examples": MAX_EXEMPLARS,
            "like_threshold": exemplars.THRESHOLD,
        }
        template_values = {"samples": samples.QUERIES, "threshold": round(service.threshold, 2)}
        return HTMLResponse(
            pages.render_template("try.html", script_data, __package__, **template_values)
        )

    @app.get("/samples/{name}")
    def get_sample(name: str) -> FileResponse:
        if name not in samples.QUERIES:
            raise HTTPException(404, "no such sample")
        return FileResponse(samples.IMAGE_DIRECTORY / name)

    @app.post("/api/scenes")
    async def upload_image(request: Request, name: str = "the upload") -> dict[str, Any]:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the image's raw bytes as the body, not a form")
        return await run_in_threadpool(
            service.add_scene, await _read_body(request, MAX_IMAGE_BYTES), name
        )

    @app.get("/api/scenes/{key}/photo")
    def get_preview(key: str) -> Response:
        return Response(service.get_scene(key).preview, media_type="image/jpeg")

    @app.post("/api/scenes/{key}/ground")
    async def post_ground_query(request: Request, key: str) -> dict[str, Any]:
        return await run_in_threadpool(
            service.handle_ground_request, key, await _parse_query(request, GroundRequest)
        )

    @app.post("/api/scenes/{key}/find")
    async def post_find_query(request: Request, key: str) -> dict[str, Any]:
        return await run_in_threadpool(
            service.handle_find_request, key, await _parse_query(request, FindRequest)
        )

    @app.get("/api/scenes/{key}/explanation")
    def get_explanation(
        key: str,
        text: str,
        caption: bool = False,
        every: bool = False,
        threshold: float | None = None,
        top_k: TopK | None = None,
    ) -> HTMLResponse:
        options: dict[str, Any] = {"caption": caption, "every": every, "top_k": top_k}
        return HTMLResponse(service.render_explanation(key, text, threshold, **options))

    return app


async def _parse_query[Schema: validation.StrictModel](
    request: Request, schema: type[Schema]
) -> Schema:
    content = await _read_body(request, _MAX_QUERY_BYTES)
    return validation.parse_value(schema, content.removeprefix(codecs.BOM_UTF8), "the query")


async def _read_body(request: Request, max_bytes: int) -> bytes:
    content, content_length = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        content += chunk
        if max(len(content), content_length) > max_bytes:
            raise HTTPException(413, f"the request is past the limit of {max_bytes:,} bytes")
    return bytes(content)


def _build_error_response(request: Request, error: Exception) -> Response:
    """Returns an HTML page for a GET request that accepts HTML, and JSON otherwise."""
    message, status = str(error), 400
    if isinstance(error, HTTPException):
        message, status = error.detail, error.status_code
    elif isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        message = f"{first_error['loc'][-1]}: {first_error['msg']}"
    if request.method != "GET" or not request.headers.get("accept", "").startswith("text/html"):
        details = {"like_index": error.index} if isinstance(error, ExemplarError) else {}
        return JSONResponse({"error": message} | details, status)
    is_scene_missing = status == 404 and "key" in request.path_params
    page = pages.render_template(
        "refusal.html", {}, __package__, message=message, is_forgotten=is_scene_missing
    )
    return HTMLResponse(page, status)
