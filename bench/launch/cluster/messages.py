"""All that launchers send each other. What arrives is checked against these types, and never unpickled."""

from msgspec import Struct

from bench.config.fields import Fields
from bench.launch.placement import Machine
from bench.launch.process_status import ProcessStatus
from bench.records.timeline import Timeline


class Message(Struct, tag=True):
    """A message's kind is the name of its class."""


class Welcome(Message):
    """The lead's first message on a connection. The reply is `MemberInfo`."""

    job: str
    timeout: float


class MemberInfo(Message):
    index: int | None  # None for a server host
    members: int
    node: str
    hostname: str
    machine: Machine
    scratch: str
    versions: dict[str, str]
    settings: Fields  # of the first run
    sweep_digest: str  # of every run's settings
    address: str | None  # of the card that the user chose
    error: str | None


class Assignment(Struct):
    """A run, and the ranks of it that one member starts."""

    config: Fields
    launcher: str
    machines: list[Machine]
    gpus: tuple[str, ...]
    timeline: Timeline | None
    first_step: int
    ranks: list[int]
    tests_network: bool = False


class Prepare(Message):
    run: Assignment


class Prepared(Message):
    data_sha256: str
    samples: int


class Build(Message):
    run: Assignment


class Built(Message): ...


class Refused(Message):
    error: str


class Start(Message):
    run: Assignment
    host: int
    starts_services: bool
    # As in `Deployment`.
    addresses: tuple[str, ...]
    host_names: list[str]
    worker_hosts: tuple[int, ...]
    server_hosts: tuple[int, ...]
    free_port: int
    store_port: int
    node_scratch: str


class Inspect(Message): ...


class Stop(Message): ...


class Report(Message):
    statuses: list[ProcessStatus]
    logs: dict[str, bytes]  # what each file has gained
    reply_to: Inspect | Stop | None = None


class Interrupted(Message): ...


class End(Message):
    status: int
    error: str | None
