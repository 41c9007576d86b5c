"""A reverse proxy that serves a service under a path prefix, and can be slow or lose replies."""

import http.client
import re
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PREFIX = "/tools/batchyard"
_OWN_HEADERS = ("connection", "content-length", "transfer-encoding", "date", "server")


@dataclass
class Fault:
    kind: str
    pattern: str
    met: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, service_url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.service = urlsplit(service_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.faults = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def fault(self, kind, pattern):
        """For the requests whose `METHOD /path` matches.

        They are `held` until the block ends, or `refused`, or passed on and their replies `lost`.
        """
        self.faults.append(fault := Fault(kind, pattern))
        try:
            yield fault
        finally:
            self.faults.remove(fault)
            fault.over.set()


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        with suppress(ConnectionError):  # the browser has moved on
            self._relay(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_GET = do_POST = do_DELETE = relay

    def _relay(self, body):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        path, kinds = self.path.removeprefix(PREFIX), set()
        for fault in list(self.server.faults):
            if re.match(fault.pattern, f"{self.command} {path}"):
                kinds.add(fault.kind)
                fault.met.set()
                if fault.kind == "held":
                    fault.over.wait()
        if "refused" in kinds:
            return self.send_error(502)
        with closing(http.client.HTTPConnection(self.server.service)) as service:
            service.request(self.command, path, body or None, dict(self.headers))
            reply = service.getresponse()
            content = reply.read()
        if "lost" in kinds:
            return self.send_error(504)
        self.send_response(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return self.wfile.write(content)

    def log_message(self, *_):
        pass
