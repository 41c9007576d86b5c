"""Drawn pictures as files and URLs, and a server on loopback that hands them out."""

import base64
import functools
import io
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from batchyard.engine.model_info import EngineOptions
from support.sighted import _processor, drawing, sighted_model
from support.stand_in import StandIn


def saved(image, kind="PNG", **options):
    """`image` may be a drawing's seed."""
    file = io.BytesIO()
    (drawing(image) if isinstance(image, int) else image).copy().save(file, kind, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(saved(data) if isinstance(data, int) else data).decode()


def url(data):
    return f"data:image/png;base64,{b64(data)}"


def shown(data):
    """As a part of a message."""
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else url(data)}}


def said(text):
    return {"type": "text", "text": text}


def user(*parts):
    return {"role": "user", "content": [said(part) if isinstance(part, str) else part for part in parts]}


@functools.cache
def model_of(family):
    """What a worker would register."""
    from batchyard.engine.engine import Engine

    engine = Engine.load(EngineOptions(str(sighted_model(family)), dtype="float32", cache_tokens=2048))
    return engine.info, engine.tokenizer_files()


class SeeingStandIn(StandIn):
    @property
    def info(self):
        return replace(super().info, image_placeholder="<image>", image_token_id=0)


def whole_processor(family="idefics3"):
    """With a chat template, and the caller's own, since a decision adds tokens to it."""
    processor = _processor.__wrapped__(sighted_model(family))
    processor.chat_template = processor.tokenizer.chat_template
    return processor


@contextmanager
def picture_server():
    """Yields its port and the paths asked for. /SEED is a drawing, and the others misbehave as named."""
    asked, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name, _, query = self.path[1:].partition("?")
            self.send_response({"missing": 404, "to": 302, "circle": 302}.get(name, 200))
            self.send_header("location", query or "/circle")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(saved(int(name)) if name.isdigit() else b"")
                while name in ("endless", "dripping") and not ended.wait(0.02 * (name == "dripping")):
                    self.wfile.write(bytes(1 if name == "dripping" else 2**16))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            ended.set()
            server.shutdown()
