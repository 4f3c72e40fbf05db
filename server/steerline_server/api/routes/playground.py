"""The playground's files. They hold nothing of the server's, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Response

from steerline.errors import NotFoundError
from steerline_server.api.vllm.errors import RefusingRoute

FOLDER = Path(__file__).parents[2] / "playground"
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # Only our own files run, they reach only this server, and no string can become markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # an upgrade must not mix old modules with new ones
}

router = APIRouter(include_in_schema=False, route_class=RefusingRoute)


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return static("index.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
def static(name: str) -> Response:
    path = {file.name: file for file in FOLDER.iterdir() if file.suffix in TYPES}.get(name)
    if path is None:
        raise NotFoundError("The playground has no such file.")
    return Response(path.read_bytes(), media_type=TYPES[path.suffix], headers=HEADERS)
