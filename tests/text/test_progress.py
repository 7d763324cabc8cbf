"""Slow work shows that it advances, quick work shows nothing, and no terminal can hold the work up."""

import io
import threading
import time

import pytest

from packtrain.text import progress
from packtrain.text.progress import Task, bar_hidden

ERASE_THE_LINE = "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def last_line(self):
        return self.getvalue().rpartition(ERASE_THE_LINE)[2]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.005)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.005)


def wait_for(text, read):
    deadline = time.monotonic() + 30
    while text not in read():
        assert time.monotonic() < deadline, read()
        time.sleep(0.005)


@pytest.mark.parametrize("stream", [Terminal(), io.StringIO()])
def test_a_task_that_ends_before_its_delay_shows_nothing(stream):
    with Task("quick", 2, delay=600, stream=stream) as task:
        task.advance()
    assert stream.getvalue() == ""


def test_a_terminal_shows_the_innermost_task_and_is_left_clean():
    terminal = Terminal()
    with Task("[/outer]", delay=0.05, stream=terminal):
        with Task("inner", 4, delay=0, stream=terminal) as inner:
            inner.advance()
            wait_for("2", lambda: str(len(progress._TERMINAL.bars)))
            wait_for("25%", terminal.last_line)
            assert "outer" not in terminal.getvalue().partition("inner")[2]
        wait_for("[/outer], 0:00:", terminal.last_line)
        with bar_hidden():
            assert terminal.last_line() == ""
        wait_for("[/outer]", terminal.last_line)
    assert terminal.last_line() == ""


def test_a_file_gets_plain_lines_without_control_characters_or_passwords():
    with Task("reading s3://me:secret@bucket/\x1b[2J", 4, delay=0, stream=(file := io.StringIO())) as task:
        task.advance(3)
        wait_for("75% done\n", file.getvalue)
    assert file.getvalue().splitlines()[-1] == "reading s3://***@bucket/ [2J, 75% done"


def test_a_stuck_terminal_does_not_hold_up_the_work(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0.01)
    is_stuck, is_free = threading.Event(), threading.Event()

    class Stuck(Terminal):
        def write(self, text):
            is_stuck.set()
            is_free.wait(60)
            return super().write(text)

    with Task("slow", 2, delay=0, stream=(terminal := Stuck())) as task:
        assert is_stuck.wait(30)
        with bar_hidden():
            task.advance()
    assert terminal.getvalue() == ""
    is_free.set()
    wait_for("0", lambda: str(len(progress._TERMINAL.bars)))
