"""The routes that answer one request while the caller waits."""

from fastapi import APIRouter

from . import other_clients, routes, tokens

router = APIRouter()
router.include_router(routes.router)
router.include_router(other_clients.router)
router.include_router(tokens.router)
