import socket
import time

import pytest

from packtrain import InputError, RunError, train
from packtrain.errors import Divergence
from packtrain.runs import webhook as module
from packtrain.runs.webhook import Webhook, slack_message
from packtrain.text.credentials import redact
from tests.support.webhook import SECRET_PATH, endpoint

SUMMARY = {"iteration": 1200, "loss": 2.5, "best_loss": None, "device_hours": 128.0, "lost_device_hours": 1.5}


def send(monkeypatch, url, act):
    """Return the warnings."""
    monkeypatch.setenv("PACKTRAIN_WEBHOOK", url)
    warnings = []
    with Webhook("runs/a", warnings.append) as webhook:
        act(webhook)
    return warnings


@pytest.mark.parametrize(
    ("act", "text"),
    [
        (
            lambda hook: hook.finished(SUMMARY),
            "finished at iteration 1,200: loss 2.5000, 128.0 device-hours (1.50 lost)",
        ),
        (lambda hook: hook.failed(RunError("no room")), "failed: no room"),
        (lambda hook: hook.failed(Divergence("not finite")), "diverged: not finite"),
    ],
)
def test_each_ending_has_its_message(monkeypatch, act, text):
    with endpoint() as server:
        assert send(monkeypatch, server.url, act) == []
    assert [message["text"] for message in server.messages] == [f"Packtrain run runs/a {text}"]


def test_each_long_wait_is_reported_once_and_a_short_one_never(monkeypatch):
    now = time.time()
    waits = None, now - 30, now - 660, now - 660, None, now - 720
    with endpoint() as server:
        send(monkeypatch, server.url, lambda hook: [hook.note_waiting(since, 7) for since in waits])
    assert sorted(message["text"] for message in server.messages) == [
        f"Packtrain run runs/a has waited {minutes} minutes for devices, at iteration 7" for minutes in (11, 12)
    ]


def test_users_text_is_neither_markup_nor_a_mention_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("PACKTRAIN_WEBHOOK", f"http://127.0.0.1{SECRET_PATH}\n")
    message = slack_message(f"<!channel> <http://a|b> & @here \x1b[2J http://127.0.0.1{SECRET_PATH}")
    assert message["text"] == "&lt;!channel&gt; &lt;http://a|b&gt; &amp; @\u200bhere  [2J ***"
    assert message["mrkdwn"] is False
    assert slack_message("a" * 99_999 + "the cause")["text"][1000:].endswith("the cause")
    assert len(slack_message("a" * 99_999)["text"]) < 3000


@pytest.mark.parametrize(("statuses", "attempts", "warnings"), [([503, 429], 3, 0), ([404], 1, 1), ([307], 1, 1)])
def test_only_a_passing_refusal_is_tried_again_and_no_redirect_is_followed(monkeypatch, statuses, attempts, warnings):
    with endpoint(statuses) as server:
        said = send(monkeypatch, server.url, lambda hook: hook.finished(SUMMARY))
    assert (len(server.messages), len(said)) == (attempts, warnings)


@pytest.mark.parametrize(("listens", "problem"), [(True, "it did not answer in time"), (False, "ConnectionError")])
def test_a_dead_endpoint_holds_up_nothing_and_its_url_stays_secret(monkeypatch, listens, problem):
    monkeypatch.setattr(module, "_CLOSING_SECONDS", 0.1 if listens else 60)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        url = f"http://127.0.0.1:{dead.getsockname()[1]}{SECRET_PATH}"
        said = list(send(monkeypatch, url, lambda hook: hook.finished(SUMMARY)))
    assert said == [f"warning: a message could not be sent to PACKTRAIN_WEBHOOK ({problem})"]
    assert redact(f"posting to {url}") == "posting to ***"


def test_a_value_that_is_no_url_is_refused_without_being_shown(monkeypatch):
    with pytest.raises(InputError, match=r"^PACKTRAIN_WEBHOOK is no http") as refusal:
        send(monkeypatch, f"file://{SECRET_PATH}", print)
    assert SECRET_PATH not in str(refusal.value)


def test_a_run_that_cannot_start_is_reported(monkeypatch, make_recipe):
    recipe = make_recipe(data__sources="/nowhere/<a>.jsonl")
    with endpoint() as server, pytest.raises(InputError):
        monkeypatch.setenv("PACKTRAIN_WEBHOOK", server.url)
        train(recipe)
    (message,) = server.messages
    assert message["text"].startswith(f"Packtrain run {recipe.run.dir} failed: ")
    assert "/nowhere/&lt;a&gt;.jsonl matches no file" in message["text"]
