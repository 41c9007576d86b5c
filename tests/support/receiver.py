"""A webhook receiver on loopback that keeps what it gets."""

import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Call = namedtuple("Call", "path headers body")


class Receiver:
    """Answers with `statuses` in turn, then 200. On the path /slow it answers only once it is told to."""

    def __init__(self, *statuses):
        self.calls = []
        self._released = threading.Event()
        receiver, statuses = self, list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.calls.append(Call(self.path, dict(self.headers), body))
                if self.path == "/slow":
                    receiver._released.wait()
                self.send_response(statuses.pop(0) if statuses else 200)
                self.send_header("location", "/redirected")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def answer_slow_calls(self):
        self._released.set()

    def __exit__(self, *_):
        self.answer_slow_calls()
        self._server.shutdown()
        self._server.server_close()

    def calls_about(self, job_id):
        return [call for call in self.calls if json.loads(call.body)["data"]["id"] == job_id]
