"""An embedded cluster's dashboard, which starts when it is first asked for a page.

Its dozen processes would take cores and memory from the ranks, and most runs never open it. So a relay listens on
the dashboard's usual port, and passes each connection on to the real one, after starting it if it must.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

_HOST = "127.0.0.1"
_PORTS = range(8265, 8315)  # those that Ray would try


class LazyDashboard:
    def __init__(self) -> None:
        for port in (*_PORTS, 0):
            with contextlib.suppress(OSError):
                self._listener = socket.create_server((_HOST, port))
                break
        self.address = f"{_HOST}:{self._listener.getsockname()[1]}"

    def serve(self, start: Callable[[], str]) -> NoReturn:
        """Relay each connection to the real dashboard, and start that at the first one.

        `start` returns the real dashboard's address. Ray's processes die with the thread that calls this.
        """
        address = ""
        while True:
            client = self._listener.accept()[0]
            address = address or start()
            threading.Thread(target=_relay, args=(client, address), daemon=True).start()


def _relay(client: socket.socket, address: str) -> None:
    host, _, port = address.rpartition(":")
    with (
        client,
        contextlib.suppress(OSError, ValueError),
        socket.create_connection((host, int(port))) as server,
        selectors.DefaultSelector() as selector,
    ):
        selector.register(client, selectors.EVENT_READ, (client, server))
        selector.register(server, selectors.EVENT_READ, (server, client))
        while selector.get_map():
            for key, _events in selector.select():
                source, target = key.data
                if data := source.recv(1 << 16):
                    target.sendall(data)
                else:
                    selector.unregister(source)
                    target.shutdown(socket.SHUT_WR)
