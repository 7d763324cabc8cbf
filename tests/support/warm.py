"""Ray workers and fork servers that start at once, for the nodes that the tests share.

Each run starts half a dozen processes that would each spend seconds importing Ray or torch. Here a node keeps one
template process for each of the two, which has done its imports, and forks them. The process that Ray or the node's
agent started only stands in for the forked one: each ends when the other does. The templates lie below their node, and
die with it. Jobs' workers, embedded clusters and the clusters of single tests start as they do for users.

Ray runs this file in place of its `setup_worker.py`.
"""

import argparse
import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import time

from packtrain.node import fork_server

NODE_VARIABLE = "TEST_NODE_NAME"
_RAY_MODULES = ("ray", "packtrain.cluster.group", "packtrain.cluster.agent", "packtrain.cluster.aggregator")


def _stand_in(template, entry, arguments, descriptors=()):
    address = f"\0packtrain-test-{os.environ[NODE_VARIABLE]}-{template}"
    with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):  # only the first to ask can bind it
        listener.bind(address)
        listener.listen(128)
        command = ["setsid", "--fork", sys.executable, "-P", __file__, "template", template, str(listener.fileno())]
        subprocess.run(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL, check=True)
    while True:
        with contextlib.suppress(ConnectionRefusedError):  # another has bound it, and does not listen yet
            child = fork_server.Child(
                address, f"__main__:{entry}", (dict(os.environ), os.getcwd(), arguments), descriptors
            )
            break
        time.sleep(0.01)
    child.has_ended(None)
    os._exit(1)


def _take_over(environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


def run_worker(link, descriptors, environment, folder, arguments):
    _take_over(environment, folder)
    fork_server.COMMAND = (sys.executable, "-P", __file__, fork_server.__name__)
    sys.argv = arguments
    with contextlib.suppress(SystemExit):
        runpy.run_path(arguments[0], run_name="__main__")


def run_fork_server(link, descriptors, environment, folder, arguments):
    _take_over(environment, folder)
    os.dup2(descriptors[0], 0)
    fork_server.serve(socket.socket(fileno=descriptors[1]))


def _start_worker():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    options, arguments = parser.parse_known_args()
    context = json.loads(options.context)
    variables = context.get("env_vars") or {}
    if context.get("command_prefix") or "PYTHONPATH" in variables:  # it brings its own code
        runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")
    os.environ.update(variables)
    _stand_in("ray", "run_worker", arguments)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["template", template, listener]:
            os.dup2(os.pipe()[0], 0)  # a server ends with its input, and this one is never closed
            fork_server.preload(_RAY_MODULES if template == "ray" else fork_server.modules_for(template))
            fork_server.serve(socket.socket(fileno=int(listener)))
        case [fork_server.__name__, device, listener]:
            _stand_in(device, "run_fork_server", [], (0, int(listener)))
        case _:
            _start_worker()
