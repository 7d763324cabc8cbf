"""An S3 server on this machine's loopback address."""

import contextlib
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

from packtrain.storage import Location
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
