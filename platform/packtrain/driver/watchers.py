"""All that shows a live run to people: the gauges, the job's progress bar, the live report and the webhook."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from packtrain.driver.restarts import will_be_restarted
from packtrain.errors import ClusterLost
from packtrain.runs.recorder import Recorder
from packtrain.runs.webhook import Webhook

if TYPE_CHECKING:
    from packtrain.cluster.job_bar import JobBar

_DASHBOARD_SECONDS = 90.0  # a cluster's dashboard may still be starting


class Watchers:
    """Shows one command's run from when it has a cluster until it ends. A rollback gives it a new recorder.

    The modules that import Ray are imported late, since bad input need not wait for them.
    """

    def __init__(self, webhook: Webhook | None) -> None:
        self._until_the_end = contextlib.ExitStack()
        self._until_recorded = contextlib.ExitStack()
        self._webhook = webhook
        self._bar: JobBar | None = None
        self._dashboard_expected_until: float | None = None
        self._recorder: Recorder | None = None

    def __enter__(self) -> Watchers:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._webhook and isinstance(error, Exception) and not will_be_restarted(error):
            self._webhook.failed(error)
        elif self._webhook and error is None and self._recorder and self._recorder.state == "finished":
            self._webhook.finished(self._recorder.summary())
        self._until_the_end.close()

    @contextlib.contextmanager
    def following(self, recorder: Recorder) -> Iterator[None]:
        """Follow this recorder. Enter the recorder within the block, so that the run's last state is shown too."""
        self._recorder = recorder
        with self._until_recorded:
            yield

    def connected(self, embedded: bool) -> None:
        """Start showing the run. Call this once the recorder is open and Ray is connected."""
        from packtrain.cluster.gauges import Gauges
        from packtrain.cluster.job_bar import JobBar
        from packtrain.cluster.last_states import LastStates

        assert self._recorder
        recorder = self._recorder
        if not embedded:  # an embedded cluster ends with its run
            last_states = LastStates(recorder.folder.location.path)

            def show_last_state(_: object, error: BaseException | None, __: object) -> None:
                if not isinstance(error, ClusterLost):
                    last_states.show(recorder.state)

            self._until_recorded.push(show_last_state)
        self._until_recorded.enter_context(Gauges(recorder))
        if self._dashboard_expected_until is None:
            self._dashboard_expected_until = time.monotonic() + _DASHBOARD_SECONDS
            if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and recorder.length:  # Ray sets it for a submitted job
                self._bar = self._until_the_end.enter_context(JobBar(recorder.length))

    def poll(self) -> None:
        """Bring the watchers up to date. The control loop calls this often, and it never waits."""
        assert self._recorder
        recorder = self._recorder
        if self._bar:
            self._bar.advance(recorder.iterations.last)
        if self._webhook:
            self._webhook.note_waiting(recorder.waiting_since, recorder.iterations.last)
        if time.monotonic() < (self._dashboard_expected_until or 0):
            self._announce_the_dashboard(recorder)

    def _announce_the_dashboard(self, recorder: Recorder) -> None:
        from packtrain.cluster.ray_internals import dashboard_address
        from packtrain.cluster.report_server import ReportServer

        if not (address := dashboard_address()):
            return
        self._dashboard_expected_until = 0.0
        recorder.events.add("dashboard", f"dashboard: http://{address}", url=f"http://{address}")
        try:
            url = self._until_the_end.enter_context(ReportServer(str(recorder.folder.location), address)).url
        except OSError as error:
            recorder.log.line(f"warning: the live report cannot be served ({error}); use `packtrain report`")
        else:
            recorder.events.add("report", f"report: {url}", url=url)
            recorder.log.report_url = url
