"""Every launcher but rank 0's. It starts what the lead tells it to, and reports back."""

import math
import socket
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

from bench.config.fields import from_fields, with_overrides
from bench.config.schema import Config
from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.launch import pacing
from bench.launch.cluster import messages
from bench.launch.cluster.channel import Channel
from bench.launch.cluster.lead import deployment_of
from bench.launch.cluster.membership import LEAD, Membership
from bench.launch.network_test import run_network_worker
from bench.launch.prepare import caching_loader, prepare
from bench.launch.process_status import ProcessStatus
from bench.launch.processes import Process, started
from bench.launch.spec import RunSpec
from bench.launch.worker import run_worker
from bench.parallel.backend import Runtime
from bench.parallel.registry import backend_for
from bench.system.clock import Deadline
from bench.system.progress import print_stderr
from bench.system.signals import ignore_stop_signals

_POLL_SECONDS, _CONNECT_TIMEOUT = 0.1, 5
_MOST_LOG_BYTES_AT_ONCE = 2**16


def follow(membership: Membership, info: messages.MemberInfo, local_config: Config) -> Exit:
    """Returns the job's status. `local_config` has the settings that may differ between hosts."""
    with closing(_connect(membership, local_config.timeout)) as channel:
        channel.send(info)
        try:
            end = _Agent(channel, local_config, Path(info.scratch)).serve()
        except KeyboardInterrupt:
            channel.send(messages.Interrupted())
            raise
    ignore_stop_signals()
    if end.status:
        print_stderr(f"The job ended with status {end.status}. {end.error or 'Rank 0 has the details.'}")
    return Exit(end.status)


def _connect(membership: Membership, timeout: float) -> Channel:
    host, ports, reason = membership.lead_host, list(membership.ports), "nothing answered"
    deadline = Deadline(timeout, longest_gap=timeout / 4)  # connecting blocks
    while ports and not deadline.has_passed():
        connection = socket.socket()
        try:
            connection.settimeout(min(timeout, _CONNECT_TIMEOUT))
            connection.connect((host, ports[0]))
        except OSError as error:
            connection.close()
            reason = error.strerror or "nothing answered"
            time.sleep(_POLL_SECONDS)
            continue
        channel = Channel(connection, timeout)
        # A server may come while the lead is busy with something else, and has no other port to try.
        first = channel.receive(Deadline(timeout if membership.index is None else _CONNECT_TIMEOUT))
        if isinstance(first, messages.Welcome) and membership.job in ("", first.job):
            channel.start_heartbeat(first.timeout)
            return channel
        channel.close()
        ports.pop(0)
    if not ports:
        raise BadInput(
            f"Port {membership.ports[-1]} of {host} is taken by something other than this job's rank 0. "
            f"Set {LEAD}=HOST:PORT on every host, with a port that is free."
        )
    raise RunFailure(
        f"Rank 0 was not reached at {host}:{ports[0]} within timeout={timeout:g} seconds ({reason}). "
        "See its output, and that this host can reach that address."
    )


class _Agent:
    def __init__(self, channel: Channel, local_config: Config, scratch: Path) -> None:
        self._channel = channel
        self._scratch = scratch
        self._overrides = {"data_dir": local_config.data_dir, "backend.archive": local_config.backend.archive}
        self._load = caching_loader()

    def serve(self) -> messages.End:
        while not isinstance(request := self._receive(math.inf), messages.End):
            if isinstance(request, messages.Start):
                self._run(request)
                continue
            try:
                if isinstance(request, messages.Prepare):
                    data = self._spec(request.run).workload.data
                    self._channel.send(messages.Prepared(data.sha256, len(data.train)))
                elif isinstance(request, messages.Build) and (runtime := self._runtime(request.run)):
                    runtime.prepare(self._config(request.run))
                    self._channel.send(messages.Built())
            except (BadInput, RunFailure, OSError) as error:
                self._channel.send(messages.Refused(format_error(error)))
        return request

    def _receive(self, timeout: float) -> messages.Message | None:
        request = self._channel.receive(Deadline(timeout))
        if request is None and self._channel.lost:
            raise RunFailure(f"Rank 0's launcher {self._channel.lost}. Resume from the folder it printed.")
        return request

    def _config(self, run: messages.Assignment) -> Config:
        # On a resume the folder's settings reach only the lead.
        overrides = {key: value for key, value in self._overrides.items() if value}
        return with_overrides(from_fields(run.config), overrides)

    def _runtime(self, run: messages.Assignment) -> Runtime | None:
        return backend_for(self._config(run), gpus=run.gpus).runtime

    def _spec(self, run: messages.Assignment) -> RunSpec:
        config = self._config(run)
        if run.timeline:
            pacing.remember(config, run.timeline)
        spec = prepare(config, self._load, (run.launcher, run.machines), run.ranks[0])
        return spec.from_step(run.first_step)

    def _processes(self, start: messages.Start) -> list[Process]:
        deployment = deployment_of(start, self._runtime(start.run), self._scratch)
        if not start.run.ranks:
            return deployment.processes()
        spec = self._spec(start.run)
        if start.run.tests_network:
            return deployment.processes(partial(run_network_worker, spec, deployment))
        return deployment.processes(partial(run_worker, spec, deployment, self._scratch))

    def _run(self, start: messages.Start) -> None:
        try:
            processes, failed = self._processes(start), []
        except (BadInput, OSError) as error:
            processes = []
            failed = [ProcessStatus(f"host{start.host}", start.host, True, 1, format_error(error))]
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            tail, reported = partial(_tail, Path(folder), Counter()), None
            with started(processes, Path(folder), lambda message: None) as local:
                while not isinstance(request := self._receive(_POLL_SECONDS), messages.Stop):
                    local.poll(0)
                    statuses, logs = local.statuses() + failed, tail()
                    if isinstance(request, messages.Inspect):
                        detailed = local.statuses(detailed=True) + failed
                        self._channel.send(messages.Report(detailed, logs, request))
                    elif statuses != reported or logs:
                        self._channel.send(messages.Report(statuses, logs))
                    reported = statuses
            self._channel.send(messages.Report([], tail(), request))


def _tail(folder: Path, offsets: Counter[str]) -> dict[str, bytes]:
    """What each log has beyond its offset, which is then moved on."""
    found = {}
    for path in folder.iterdir():
        with path.open("rb") as log:
            log.seek(offsets[path.name])
            if content := log.read(_MOST_LOG_BYTES_AT_ONCE):
                found[path.name] = content
                offsets[path.name] += len(content)
    return found
