"""The dashboard: static files that hold no one's data, and call the API with the visitor's key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from . import previews

FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
HEADERS = {
    # The browser itself refuses inline script, other origins, and text assigned as markup.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)
router.include_router(previews.router)


@router.get("/")
def page() -> FileResponse:
    return asset("index.html")


@router.get("/dashboard/{name}")
def asset(name: str) -> FileResponse:
    if name not in FILES:
        raise HTTPException(404, "The dashboard has no such file.")
    return FileResponse(FILES[name], headers=HEADERS)
