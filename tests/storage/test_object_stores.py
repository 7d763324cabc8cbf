"""An object store's limits and errors, from servers on loopback."""

import contextlib
import http.server
import re
import threading

import numpy as np
import pytest

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.state import DamagedState
from packtrain.checkpoint.store import CheckpointStore
from packtrain.storage import location as storage
from packtrain.storage import retries
from packtrain.storage.location import Location, copy_files
from packtrain.storage.retries import is_transient
from tests.support.small_checkpoints import VALUES, WHOLE, save


@contextlib.contextmanager
def served(answer):
    """A bucket whose every request gets `answer(request)`: a status, headers and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = do_PUT = reply

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Location("s3://runs", f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1")
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "passes"),
    [
        (301, "PermanentRedirect", False),
        (400, "AuthorizationHeaderMalformed", False),
        (400, "InvalidArgument", False),
        (400, "EntityTooLarge", False),
        (403, "AccessDenied", False),
        (404, "NoSuchBucket", False),
        (400, "ExpiredToken", True),
        pytest.param(503, "SlowDown", True, marks=pytest.mark.slow),
    ],
)
def test_only_an_error_that_waiting_may_cure_is_retried(status, code, passes):
    body = f"<Error><Code>{code}</Code><Message>as asked</Message></Error>".encode()
    with served(lambda _: (status, {}, body)) as bucket, pytest.raises(OSError) as raised:  # noqa: SIM117
        with (bucket / "file").create() as file:
            file.write(b"")
    assert is_transient(raised.value) == passes, raised.value


def test_a_bucket_in_another_region_is_refused_at_once_with_the_fix(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (1000,))
    moved = 301, {"x-amz-bucket-region": "eu-west-1"}, b""
    with served(lambda _: moved) as bucket, pytest.raises(OSError, match="in another region; name its own in the URI"):
        (bucket / "run.json").read()


def test_files_are_fetched_several_at_a_time_and_each_in_several_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_COPIED_BLOCK", 101)
    content, together = bytes(range(202)) * 2, threading.Barrier(8, timeout=20)  # two files of four blocks

    def answer(request):
        if request.command == "HEAD":
            return 200, {}, content
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        together.wait()
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]

    with served(answer) as bucket:
        copy_files(["a", "b"], bucket, Location.of(tmp_path))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content, content]


def test_a_shard_too_large_for_one_object_is_written_in_parts_which_are_read_kept_and_pruned_as_one(
    bucket, monkeypatch
):
    store = CheckpointStore(bucket / "parts")
    monkeypatch.setattr("packtrain.checkpoint.shards.LARGEST_OBJECT", 301)
    for iteration in (1, 2, 3):
        save(store, iteration, keep=2)
    state = store.open(3).state
    assert min(len(shard.files) for shard in state.shards) > 1
    for kind, values in VALUES.items():
        assert np.array_equal(StateReader(state).read("w", WHOLE, kind), values)
    parts = [name for shard in state.shards for name in shard.files]
    assert (store.iterations(), store.folder(3).names()) == ([2, 3], sorted(["manifest.json", *parts]))
    (store.folder(3) / parts[1]).remove()
    with pytest.raises(DamagedState, match=r"part-001-rank-00000-a\.safetensors is missing"):
        store.open(3)
    monkeypatch.setattr(storage, "LARGEST_OBJECT", 701)
    with pytest.raises(OSError, match="an object can take at most"):
        (bucket / "too-large").write(bytes(702))
