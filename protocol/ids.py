"""Identifiers that sort by age, so that a list can continue after one that has since been deleted."""

import secrets
import time


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def created_at(identifier: str) -> int:
    return int(identifier[-32:-16], 16) // 10**9
