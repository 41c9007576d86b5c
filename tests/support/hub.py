"""A hub on loopback with one data set, for what the public one cannot be made to do."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "team/corpus"


class Hub:
    def __init__(self, files):
        self.files = files
        self.download_status = 200
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, code, body = hub._answer(unquote(urlsplit(self.path).path))
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                self.send_header("content-length", str(len(body)))
                if code:
                    self.send_header("x-error-code", code)
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
                hub._asked = form.get("paths", [])
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _answer(self, path):
        api, download = f"/api/datasets/{REPOSITORY}", f"/datasets/{REPOSITORY}/resolve/main/"
        if path in (api, f"{api}/revision/main"):
            return 200, None, {"id": REPOSITORY}
        if path.startswith(download):
            return self.download_status, None, self.files[path.removeprefix(download)]
        if path == f"{api}/paths-info/main":
            return 200, None, [entry for entry in self._entries() if entry["path"] in self._asked]
        if path.startswith(f"{api}/tree/main"):
            folder = path.removeprefix(f"{api}/tree/main").strip("/")
            found = [entry for entry in self._entries() if entry["path"].rpartition("/")[0] == folder]
            return (200, None, found) if found else (404, "EntryNotFound", {})
        return 404, "RevisionNotFound" if path.startswith(api) else "RepoNotFound", {}

    def _entries(self):
        folders = {name[:at] for name in self.files for at, letter in enumerate(name) if letter == "/"}
        return [{"type": "directory", "path": name, "oid": "0"} for name in folders] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.files.items()
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
