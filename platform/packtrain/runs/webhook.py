"""Telling people about a run, through the URL in PACKTRAIN_WEBHOOK."""

from __future__ import annotations

import html
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from packtrain.errors import Divergence, InputError
from packtrain.runs.records.device_time import describe_device_hours
from packtrain.text.credentials import WEBHOOK_VARIABLE, redact
from packtrain.text.printable import printable_lines

LONG_WAIT_SECONDS = 600.0
_ATTEMPT_DELAYS = (0.0, 1.0, 10.0, 60.0)  # the seconds before each attempt
_REQUEST_SECONDS = 10.0
_CLOSING_SECONDS = 5.0
_LONGEST_TEXT = 2000  # characters


def slack_message(text: str) -> dict[str, Any]:
    """Return a message in the format of Slack's incoming webhooks, in which nothing is read as markup or a mention."""
    text = printable_lines(redact(text))
    if len(text) > _LONGEST_TEXT:  # a traceback ends with its cause
        text = f"{text[: _LONGEST_TEXT // 2]}\n...\n{text[-_LONGEST_TEXT // 2 :]}"
    # Slack needs angle brackets for a mention. Other services that take its format do not.
    text = re.sub(r"@(?=\w)", "@\N{ZERO WIDTH SPACE}", html.escape(text, quote=False))
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


class Webhook:
    """Sends a run's messages in the background. Without PACKTRAIN_WEBHOOK it does nothing.

    Use it in a `with`, whose end waits up to 5 seconds for the messages that are under way.
    """

    def __init__(self, run: str, warn: Callable[[str], None]) -> None:
        self._url = _configured_url()
        self._run = run
        self._warn = warn
        self._senders: list[threading.Thread] = []
        self._closing = threading.Event()
        self._reported_wait: float | None = None

    def __enter__(self) -> Webhook:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for sender in self._senders:
            sender.join(max(deadline - time.monotonic(), 0))
        if any(sender.is_alive() for sender in self._senders):
            self._warn_of("it did not answer in time")

    def finished(self, summary: Mapping[str, Any]) -> None:
        losses = {"loss": summary["loss"], "best validation loss": summary["best_loss"]}
        figures = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
        figures.append(describe_device_hours(summary))
        self._send(f"finished at iteration {summary['iteration']:,}: {', '.join(figures)}")

    def failed(self, error: BaseException) -> None:
        outcome = "diverged" if isinstance(error, Divergence) else "failed"
        self._send(f"{outcome}: {str(error) or type(error).__name__}")

    def note_waiting(self, since: float | None, iteration: int) -> None:
        """Send one message for each long wait for devices. `since` is when the wait began, or None if there is none."""
        if since is not None and since != self._reported_wait and (waited := time.time() - since) >= LONG_WAIT_SECONDS:
            self._reported_wait = since
            self._send(f"has waited {waited / 60:.0f} minutes for devices, at iteration {iteration:,}")

    def _send(self, text: str) -> None:
        if self._url:
            message = slack_message(f"Packtrain run {self._run} {text}")
            self._senders.append(threading.Thread(target=self._post, args=(message,), daemon=True))
            self._senders[-1].start()

    def _post(self, message: dict[str, Any]) -> None:
        import requests

        for delay in _ATTEMPT_DELAYS:
            self._closing.wait(delay)
            try:
                status = requests.post(
                    self._url, json=message, timeout=_REQUEST_SECONDS, allow_redirects=False
                ).status_code
            except (OSError, ValueError) as error:
                problem = type(error).__name__  # the error's text quotes parts of the URL
                continue
            if status < 300:
                return
            problem = f"HTTP status {status}"
            if status < 500 and status != 429:  # the same request would be refused again
                break
        self._warn_of(problem)

    def _warn_of(self, problem: str) -> None:
        self._warn(f"warning: a message could not be sent to {WEBHOOK_VARIABLE} ({problem})")


def _configured_url() -> str:
    url = os.environ.get(WEBHOOK_VARIABLE, "").strip()
    try:
        is_valid = not url or (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{WEBHOOK_VARIABLE} is no http:// or https:// URL; set it to your webhook's, or unset it")
    return url
