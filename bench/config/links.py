"""The hosts of an emulated cluster and their links, as the config describes them."""

import re
from dataclasses import dataclass
from typing import Any

from bench.config.schema import Config
from bench.errors import BadInput

MAX_HOSTS = 16
_BITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_SECONDS = {"ms": 1e-3, "s": 1.0}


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


def links_of(config: Config, hosts: int) -> list[Link]:
    """Empty for a local run. A list may be longer than `hosts`, so that it suits all runs of a sweep."""
    if config.launcher == "local":
        for key in ("link", "link_delay", "link_changes"):
            if (value := getattr(config, key)) is not None:
                raise BadInput(f"{key}={value} would have no effect on loopback. Add launcher=emulated.")
        return []
    if config.link is None:
        raise BadInput("launcher=emulated needs a rate. Add link=200mbit, for example.")
    nodes = len(config.ranks_per_node)
    if hosts > MAX_HOSTS:
        raise BadInput(
            f"nodes={nodes} and {hosts - nodes} server hosts make {hosts} hosts. Use at most {MAX_HOSTS}."
        )
    names = [f"node{n}" if n < nodes else f"server{n - nodes}" for n in range(hosts)]
    rates, delays = (_for_each(key, getattr(config, key) or 0, names) for key in ("link", "link_delay"))
    return [
        Link(name, _rate("link", rate), delay and _quantity("link_delay", delay, _SECONDS, "0ms", "1s"))
        for name, rate, delay in zip(names, rates, delays, strict=False)
    ]


def link_changes(config: Config, hosts: int, steps: int) -> list[LinkChange]:
    given = config.link_changes or []
    changes = []
    for change in given if isinstance(given, list) else [given]:
        is_whole = isinstance(change, dict) and set(change) == {"step", "host", "link"}
        if not is_whole or change["step"] not in range(steps) or change["host"] not in range(hosts):
            raise BadInput(
                f"link_changes={given} is not a list like [{{step:10,host:1,link:50mbit}}], with steps "
                f"from 0 to {steps - 1} and hosts from 0 to {hosts - 1}. Write it so."
            )
        changes.append(LinkChange(change["step"], int(change["host"]), _rate("link_changes", change["link"])))
    return changes


def _for_each(key: str, value: Any, hosts: list[str]) -> list[Any]:
    if not isinstance(value, list):
        return [value] * len(hosts)
    if len(value) < len(hosts):
        raise BadInput(f"{key}={value} is too short. Give one value, or one for each of {', '.join(hosts)}.")
    return value


def _rate(key: str, value: Any) -> float:
    return _quantity(key, value, _BITS, "1mbit", "10gbit")


def _quantity(key: str, value: Any, units: dict[str, float], least: str, most: str) -> float:
    def parsed(text: str) -> float:
        match = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(units)})(?:/s)?", text.lower())
        return float(match[1]) * units[match[2]] if match else -1

    if not parsed(least) <= parsed(str(value)) <= parsed(most):
        raise BadInput(
            f"{key}={value} is not from {least} to {most}. Use a number with {' or '.join(units)}."
        )
    return parsed(str(value))
