"""When a node's rescuer acts, and when it does not."""

import functools
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from packtrain.node.rescuer import RescuerContact, RescuerLine
from tests.support.cluster import eventually, kill, living

AGENT = """
import functools, pathlib, sys
from packtrain.checkpoint.snapshot import Slot
from packtrain.node.processes import listening_socket
from packtrain.node.rescuer import Rescuer
from tests.support.rescues import describe
rescuer = Rescuer(listening_socket("127.0.0.1"), functools.partial(describe, sys.argv[1]))
slots = [Slot(4) for _ in range(2)]
for key, slot in zip("ab", slots):
    slot.write(0, key.encode() * 4)
    rescuer.hold(key, slot.path, None)
for generation in (1, 2):
    rescuer.add_records(generation, 0, [(1, b""), (2, b"")], 0)
rescuer.add_records(2, 0, [(3, b"")], 1)
rescuer.free({"a"}, {1})
print(tuple(rescuer.contact()), flush=True)
input()
"""
HELD = "{'b': b'bbbb'} {(2, 0): [2, 3]}"


@pytest.fixture
def node(tmp_path):
    command = [sys.executable, "-c", AGENT, tmp_path / "rescued"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        contact = RescuerContact(*eval(agent.stdout.readline()))
        rescuer = psutil.Process(contact.pid)

        def outcome():
            eventually(lambda: not living([rescuer]), "end to the rescuer", 30)
            return (tmp_path / "rescued").read_text() if (tmp_path / "rescued").exists() else None

        yield agent, contact, outcome
        agent.kill()
        for process in living([rescuer]):
            kill(process.pid)


def test_a_line_that_closes_without_a_word_ends_the_agent_and_saves_what_it_held(node):
    agent, contact, outcome = node
    line = RescuerLine(contact)
    time.sleep(0.2)
    if not (child := os.fork()):  # as the user's own data loader may
        time.sleep(60)
        os._exit(0)
    line.close(dismiss=False)
    try:
        assert (outcome(), agent.wait()) == (HELD, -9)
    finally:
        kill(child)
        os.waitpid(child, 0)


def test_neither_a_stranger_nor_a_lost_agent_starts_a_rescue_while_the_driver_lives(node):
    agent, contact, outcome = node
    for greeting in (b"", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"):
        with socket.create_connection(contact.address) as stranger:
            stranger.sendall(greeting)
    line = RescuerLine(contact)
    eventually(functools.partial(is_refused, contact.address), "end to the listening")
    agent.kill()
    agent.wait()
    line.close(dismiss=True)
    assert outcome() is None


def is_refused(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


def test_a_rescuer_that_the_driver_never_reached_goes_by_the_agents_end(node):
    agent, _, outcome = node
    time.sleep(0.2)
    agent.kill()
    assert outcome() == HELD
