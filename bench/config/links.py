"""The hosts of an emulated cluster and their links, as the config describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bench.config.changes import entries
from bench.config.schema import Config
from bench.config.units import delay_of, rate_of
from bench.errors import BadInput, as_typed

MAX_HOSTS = 16


@dataclass(frozen=True)
class Link:
    host: str
    bits_per_second: float
    delay: float  # in seconds, each way, between the host and the switch


@dataclass(frozen=True)
class LinkChange:
    step: int
    host: int
    bits_per_second: float


def server_hosts(config: Config) -> list[int]:
    """The host of each BytePS server. The nodes are the first hosts, and servers of their own follow."""
    nodes, colocate = len(config.ranks_per_node), config.backend.colocate
    first = 0 if colocate else nodes
    return list(range(first, first + (config.servers or (nodes if colocate else 1))))


def host_names(config: Config, servers: Sequence[int]) -> list[str]:
    nodes = len(config.ranks_per_node)
    return [f"node{n}" for n in range(nodes)] + [f"server{n - nodes}" for n in servers if n >= nodes]


def links_of(config: Config, names: list[str]) -> list[Link]:
    """Empty for a local run. A list may be longer than `hosts`, so that it suits all runs of a sweep."""
    if config.launcher == "local":
        for key in ("link", "link_delay", "link_changes"):
            if (value := getattr(config, key)) is not None:
                raise BadInput(
                    f"{key}={as_typed(value)} would have no effect on loopback. Add launcher=emulated."
                )
        return []
    if config.link is None:
        raise BadInput("launcher=emulated needs a rate. Add link=200mbit, for example.")
    nodes, hosts = len(config.ranks_per_node), len(names)
    if hosts > MAX_HOSTS:
        raise BadInput(
            f"nodes={nodes} and {hosts - nodes} server hosts make {hosts} hosts. Use at most {MAX_HOSTS}."
        )
    rates = _for_each("link", config.link, names, rate_of)
    delays = _for_each(
        "link_delay", "0ms" if config.link_delay is None else config.link_delay, names, delay_of
    )
    return list(map(Link, names, rates, delays))


def link_changes(config: Config, hosts: int, steps: int) -> list[LinkChange]:
    found = entries(config, "link_changes", {"step": 10, "host": 1, "link": "50mbit"}, step=steps, host=hosts)
    setting = f"link_changes={as_typed(config.link_changes)}"
    return [LinkChange(entry["step"], entry["host"], rate_of(setting, entry["link"])) for entry in found]


def _for_each(key: str, value: Any, hosts: list[str], parse: Callable[[str, Any], float]) -> list[float]:
    setting, values = f"{key}={as_typed(value)}", value if isinstance(value, list) else [value] * len(hosts)
    if len(values) < len(hosts):
        raise BadInput(f"{setting} is too short. Give one value, or one for each of {', '.join(hosts)}.")
    return [parse(setting, item) for item in values]
