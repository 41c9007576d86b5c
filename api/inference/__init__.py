"""The routes that answer one request while the caller waits."""

from fastapi import APIRouter

from . import adapters, routes, tokens

router = APIRouter()
router.include_router(routes.router)
router.include_router(adapters.router)
router.include_router(tokens.router)
