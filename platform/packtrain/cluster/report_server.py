"""Serves a live run's report from its driver, on the dashboard's network interface and behind the dashboard's token."""

from __future__ import annotations

import base64
import contextlib
import http.server
import math
import os
import socket
import subprocess
import sys
import threading
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from packtrain.cluster.ray_internals import TOKEN_COOKIE, dashboard_accepts

_PORTS = range(8365, 8415)
_FRESH_SECONDS = 10.0
_RENDER_SECONDS = 300.0
_RENDERING_SHARE = 0.2  # of one core, at most, however many browsers ask


class ReportServer:
    """Answers GET requests for the report of the run in `run_dir` while a `with` block runs.

    The page is made only when it is asked for, and by another process, so it never holds up the control loop.
    """

    def __init__(self, run_dir: str, dashboard: str) -> None:
        self._run_dir = run_dir
        self._rendering = threading.Lock()
        self._page: bytes | None = None
        self._fresh_until = -math.inf
        listener, host = _listen(urlsplit(f"http://{dashboard}").hostname or "127.0.0.1")
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._server = _Server(listener, self)

    def __enter__(self) -> ReportServer:
        threading.Thread(target=self._server.serve_forever, args=(0.2,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def page(self) -> bytes | None:
        """Return the report, or None if it cannot be made at present."""
        with self._rendering:
            started = time.monotonic()
            if started > self._fresh_until:
                self._page = self._render()
                ended = time.monotonic()
                self._fresh_until = max(ended + _FRESH_SECONDS, started + (ended - started) / _RENDERING_SHARE)
            return self._page

    def _render(self) -> bytes | None:
        command = [sys.executable, "-P", "-m", "packtrain.tools.report.live", self._run_dir]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, env=environment, capture_output=True, timeout=_RENDER_SECONDS, check=True
            ).stdout
        return None


def _listen(dashboard_host: str) -> tuple[socket.socket, str]:
    """Listen at the dashboard's address, or on loopback if the dashboard is on another machine."""
    for host in (dashboard_host, "127.0.0.1"):
        for port in (*_PORTS, 0):
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                return socket.create_server((host, port), family=family), host
    raise OSError("no port is free")


class _Server(http.server.ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, report: ReportServer) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.report = report

    def handle_error(self, *_: Any) -> None:
        """Keep a browser that hangs up out of the run's log."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if not any(map(dashboard_accepts, self._tokens())):
            advice = b"Sign in to Ray's dashboard at this host name first, or give the cluster's token as the password."
            self._answer(HTTPStatus.UNAUTHORIZED, advice)
        elif path == "/plotly.js":
            from plotly.offline import get_plotlyjs

            self._answer(HTTPStatus.OK, get_plotlyjs().encode(), "text/javascript")
        elif path != "/":
            self._answer(HTTPStatus.NOT_FOUND, b"The report is at /.")
        elif page := self.server.report.page():
            self._answer(HTTPStatus.OK, page, "text/html")
        else:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"The report could not be made; `packtrain report` says why.")

    def _tokens(self) -> list[str]:
        """Return the request's tokens: in a header or a cookie as the dashboard takes them, or as a password."""
        cookies = (each.strip().partition("=") for each in self.headers.get("Cookie", "").split(";"))
        tokens = [value.strip('"') for name, _, value in cookies if name == TOKEN_COOKIE]
        for header in ("Authorization", "X-Ray-Authorization"):
            scheme, _, value = self.headers.get(header, "").partition(" ")
            with contextlib.suppress(ValueError):
                tokens.append(base64.b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value)
        return tokens

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="Ray token"')
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        """Keep requests out of the run's log."""
