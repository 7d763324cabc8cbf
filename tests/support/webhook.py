"""A webhook's endpoint on loopback."""

import contextlib
import http.server
import json
import threading

SECRET_PATH = "/services/T0/B0/a-secret-part"


@contextlib.contextmanager
def endpoint(statuses=()):
    """Yield a server with its `url` and the `messages` it got. It answers with these statuses, and then with 200."""
    statuses = iter(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (SECRET_PATH, "application/json")
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(next(statuses, 200))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.messages = f"http://127.0.0.1:{server.server_port}{SECRET_PATH}", []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
