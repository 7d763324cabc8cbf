"""An S3 server on this machine's loopback address."""

import contextlib
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import dataclass

from packtrain.storage.location import Location
from tests.support.cluster import eventually, free_port

# For the environment. With these, no client looks for credentials at a metadata address.
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@dataclass
class ObjectStore:
    server: subprocess.Popen
    bucket: Location

    @contextlib.contextmanager
    def frozen(self):
        self.server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def object_store():
    import boto3

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "S3 server")
            boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="runs")
            query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            yield ObjectStore(server, Location("s3://runs", query))
        finally:
            server.kill()


@dataclass
class Meter:
    """As the clients see it."""

    requests: int = 0
    sent: int = 0
    received: int = 0


@contextlib.contextmanager
def metered(store):
    """The same bucket by way of a relay that counts, and its counts."""
    meter, port = Meter(), int(re.search(r":(\d+)", store.bucket.query)[1])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server, contextlib.suppress(OSError):
                while data := (ready := select.select([self.request, server], [], [])[0][0]).recv(1 << 20):
                    if ready is server:
                        meter.received += len(data)
                    else:
                        meter.sent += len(data)
                        meter.requests += bool(re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", data))
                    (self.request if ready is server else server).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        relay.socket.listen(128)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield Location(store.bucket.path, store.bucket.query.replace(f":{port}", f":{relay.server_address[1]}")), meter
        relay.shutdown()
