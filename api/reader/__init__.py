"""What the dashboard reads of a job. These routes are shaped for its page, and are no part of the API."""

from .routes import router

__all__ = ["router"]
