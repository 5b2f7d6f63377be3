"""Every launcher but rank 0's. It starts what the lead tells it to, and reports back."""

import dataclasses
import math
import socket
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from bench.backends.backend import Runtime
from bench.config.fields import changed, from_fields
from bench.config.schema import Config
from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.launch import pacing
from bench.launch.cluster.channel import Channel, Message
from bench.launch.cluster.greeting import Greeting
from bench.launch.cluster.lead import deployment_of
from bench.launch.cluster.membership import LEAD, Membership
from bench.launch.placement import Machine
from bench.launch.prepare import backend_of, prepare, remembering_loader
from bench.launch.process_status import ProcessStatus
from bench.launch.processes import Process, started
from bench.launch.spec import RunSpec
from bench.launch.worker import run_worker
from bench.records.timeline import Timeline
from bench.system.clock import Deadline
from bench.system.progress import print_stderr
from bench.system.signals import ignore_stop_signals

_POLL_SECONDS, _SECONDS_TO_GREET = 0.1, 5
_MOST_LOG_BYTES_AT_ONCE = 2**16


def follow(membership: Membership, greeting: Greeting, own: Config) -> Exit:
    """Returns the job's status. `own` has the settings that may differ between hosts."""
    with closing(_connect(membership, own.timeout)) as channel:
        channel.send("hello", greeting=dataclasses.asdict(greeting))
        try:
            end = _Orders(channel, own, Path(greeting.scratch)).obey()
        except KeyboardInterrupt:
            channel.send("interrupted")
            raise
    ignore_stop_signals()
    if end["status"]:
        print_stderr(
            f"The job ended with status {end['status']}. {end['message'] or 'Rank 0 has the details.'}"
        )
    return Exit(end["status"])


def _connect(membership: Membership, timeout: float) -> Channel:
    host, ports, reason = membership.lead_host, list(membership.ports), "nothing answered"
    deadline = Deadline(timeout, longest_gap=timeout / 4)  # connecting blocks
    while ports and not deadline.has_passed():
        connection = socket.socket()
        try:
            connection.settimeout(min(timeout, _SECONDS_TO_GREET))
            connection.connect((host, ports[0]))
        except OSError as error:
            connection.close()
            reason = error.strerror or "nothing answered"
            time.sleep(_POLL_SECONDS)
            continue
        channel = Channel(connection, timeout)
        # A server may come while the lead is busy with something else, and has no other port to try.
        first = channel.receive(Deadline(timeout if membership.index is None else _SECONDS_TO_GREET)) or {}
        if first.get("kind") == "lead" and membership.job in ("", first["job"]):
            channel.keep_alive(first["timeout"])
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


class _Orders:
    def __init__(self, channel: Channel, own: Config, scratch: Path) -> None:
        self._channel = channel
        self._scratch = scratch
        self._own = {"data_dir": own.data_dir, "backend.archive": own.backend.archive}
        self._load = remembering_loader()

    def obey(self) -> Message:
        """Until the last order, which is returned."""
        while (order := self._next(math.inf) or {})["kind"] != "end":
            if order["kind"] == "start":
                self._run(order)
                continue
            try:
                if order["kind"] == "prepare":
                    data = self._job(order).workload.data
                    self._channel.send("prepared", data=data.sha256, samples=len(data.train))
                elif order["kind"] == "build" and (runtime := self._runtime(order)):
                    runtime.prepare(self._config(order))
                    self._channel.send("built")
            except (BadInput, RunFailure, OSError) as error:
                self._channel.send("refusal", message=format_error(error))
        return order

    def _next(self, patience: float) -> Message | None:
        order = self._channel.receive(Deadline(patience))
        if order is None and self._channel.lost:
            raise RunFailure(f"Rank 0's launcher {self._channel.lost}. Resume from the folder it printed.")
        return order

    def _config(self, order: Message) -> Config:
        config = from_fields(order["config"])
        # On a resume the folder's settings reach only the lead.
        return changed(config, {key: value for key, value in self._own.items() if value})

    def _runtime(self, order: Message) -> Runtime | None:
        return backend_of(self._config(order), gpus=order["gpus"]).runtime

    def _job(self, order: Message) -> RunSpec:
        config = self._config(order)
        if order["timeline"]:
            pacing.remember(config, Timeline.from_json(order["timeline"]))
        machines = [Machine.from_json(fields) for fields in order["machines"]]
        spec = prepare(config, self._load, (order["launcher"], machines), order["ranks"][0])
        return spec.from_step(order["first_step"])

    def _processes(self, order: Message) -> list[Process]:
        deployment = deployment_of(order, self._runtime(order), self._scratch)
        if not order["ranks"]:
            return deployment.processes()
        return deployment.processes(partial(run_worker, self._job(order), deployment, self._scratch))

    def _run(self, order: Message) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            logs = _Logs(Path(folder))

            def report(kind: str, seen: list[ProcessStatus], news: dict[str, str]) -> None:
                self._channel.send(kind, seen=[vars(sighting) for sighting in seen], logs=news)

            try:
                processes, trouble = self._processes(order), []
            except (BadInput, OSError) as error:
                processes = []
                trouble = [ProcessStatus(f"host{order['host']}", order["host"], True, 1, format_error(error))]
            with started(processes, Path(folder), lambda message: None) as crew:
                reported = None
                while (kind := (self._next(_POLL_SECONDS) or {}).get("kind")) != "stop":
                    crew.listen(0)
                    seen, news = crew.sightings() + trouble, logs.news()
                    if kind == "look":
                        report("looked", crew.sightings(closely=True) + trouble, news)
                    elif seen != reported or news:
                        report("report", seen, news)
                    reported = seen
            report("stopped", [], logs.news())


class _Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, int] = {}

    def news(self) -> dict[str, str]:
        found = {}
        for path in self._folder.iterdir():
            if path.stat().st_size > (sent := self._sent.get(path.name, 0)):
                with path.open("rb") as log:
                    log.seek(sent)
                    content = log.read(_MOST_LOG_BYTES_AT_ONCE)
                self._sent[path.name] = sent + len(content)
                found[path.name] = content.decode(errors="replace")
        return found
