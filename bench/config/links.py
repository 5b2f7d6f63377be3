"""The hosts of an emulated cluster and their links, and the rates and delays that describe a link.

People write one rate as 10gbit, 10G, 10GbE or 10 Gbit/s. Each is parsed to an exact decimal, so that all
spellings compare equal and can be written back in one.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from bench.config.changes import entries
from bench.config.schema import Config
from bench.errors import BadInput, as_typed

MAX_HOSTS = 16
SLOWEST, FASTEST = 1e5, 1e10  # bits a second that a link is really shaped to, after any `time_scale`

_BITS = {"kbit": Decimal("1e3"), "mbit": Decimal("1e6"), "gbit": Decimal("1e9")}
_SECONDS = {"us": Decimal("1e-6"), "ms": Decimal("1e-3"), "s": Decimal(1)}
_PREFIXES = {prefix: Decimal(1000) ** power for power, prefix in enumerate("kmgt", 1)}
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?) ?"
_RATE = re.compile(rf"{_NUMBER}([kmgt])(.*)", re.IGNORECASE)
_DELAY = re.compile(rf"{_NUMBER}(us|ms|s)(?:/s)?", re.IGNORECASE)
# These match what follows the prefix. The first takes 10G, 10gbit, 10 Gbit/s, 25GbE, 10GigE and 10Gbps.
_OF_BITS = re.compile(r"(?i:bits?(/s|/sec|ps)?|be|ige)?|bps")
_OF_BYTES = re.compile(r"bytes?(/s|/sec|ps)?", re.IGNORECASE)
_OF_EITHER = re.compile(r"b(/s|/sec|ps)?", re.IGNORECASE)


@dataclass(frozen=True)
class Link:
    """The link between one emulated host and the switch."""

    host: str
    bits_per_second: float
    delay: float  # in seconds, each way


@dataclass(frozen=True)
class LinkChange:
    """From `step` on, a host's link has this rate."""

    step: int
    host: int
    bits_per_second: float


def server_hosts(config: Config) -> list[int]:
    """Return the host of each BytePS server. The nodes come first, and then hosts that only serve."""
    nodes = len(config.ranks_per_node)
    if config.backend.colocate:
        return list(range(config.servers or nodes))
    return list(range(nodes, nodes + (config.servers or 1)))


def host_names(config: Config, servers: Sequence[int]) -> list[str]:
    """Return the names of all hosts, given the host of each server."""
    nodes = len(config.ranks_per_node)
    return [f"node{n}" for n in range(nodes)] + [f"server{n - nodes}" for n in servers if n >= nodes]


def links_of(config: Config, names: list[str]) -> list[Link]:
    """Return the link of each named host, or none for a run on loopback."""
    if config.launcher == "local":
        for key in ("link", "link_delay", "link_changes"):
            if getattr(config, key) is not None:
                setting = f"{key}={as_typed(getattr(config, key))}"
                raise BadInput(f"{setting} would have no effect on loopback. Add launcher=emulated.")
        return []
    if config.link is None:
        raise BadInput("launcher=emulated needs a rate. Add link=200mbit, for example.")
    if len(names) > MAX_HOSTS:
        nodes = len(config.ranks_per_node)
        raise BadInput(f"nodes={nodes} makes {len(names)} hosts with any servers. Use at most {MAX_HOSTS}.")
    rates = _for_each("link", config.link, names, partial(rate_of, most=_most_rate(config)))
    delays = _for_each("link_delay", 0 if config.link_delay is None else config.link_delay, names, delay_of)
    return list(map(Link, names, rates, delays))


def _for_each(key: str, value: Any, hosts: list[str], parse: Callable[[str, Any], float]) -> list[float]:
    """Parse one value for all hosts, or a list by host. That may be too long, so as to suit a whole sweep."""
    setting = f"{key}={as_typed(value)}"
    values = value if isinstance(value, list) else [value] * len(hosts)
    if len(values) < len(hosts):
        raise BadInput(f"{setting} is too short. Give one value, or one for each of {', '.join(hosts)}.")
    return [parse(setting, item) for item in values]


def link_changes(config: Config, hosts: int, steps: int) -> list[LinkChange]:
    found = entries(config, "link_changes", {"step": 10, "host": 1, "link": "50mbit"}, step=steps, host=hosts)
    setting = f"link_changes={as_typed(config.link_changes)}"
    most = _most_rate(config)
    return [LinkChange(each["step"], each["host"], rate_of(setting, each["link"], most)) for each in found]


def _most_rate(config: Config) -> str:
    """Return the fastest link that can be asked for. A paced run can slow it down, along with its pace."""
    return "3200gbit" if config.paced and config.time_scale != 1 else "10gbit"


def rate_of(setting: str, value: Any, most: str = "10gbit") -> float:
    """Return a rate in bits a second. `setting` is the KEY=VALUE that holds `value`, for messages."""
    rate = _bits(setting, value)
    if not _BITS["mbit"] <= rate <= _bits(setting, most):
        raise BadInput(f"{setting}: {value} is out of range. Use from 1mbit to {most}.")
    return float(rate)


def delay_of(setting: str, value: Any) -> float:
    """Return a delay in seconds. `setting` is the KEY=VALUE that holds `value`, for messages."""
    seconds = _seconds(setting, value)
    if seconds > 1:
        raise BadInput(f"{setting}: {value} is out of range. Use from 0ms to 1s.")
    return float(seconds)


def canonical(key: str, value: Any) -> Any:
    """Spell the value of `link`, `link_delay` or `link_changes` so that 1000Mbps and 1gbit are equal."""
    if isinstance(value, list):
        return [canonical(key, item) for item in value]
    if isinstance(value, dict):
        return {name: canonical(name, item) if name == "link" else item for name, item in value.items()}
    with suppress(BadInput):  # a bad value is refused later, when its run is prepared
        if key == "link_delay":
            return _spelled(_seconds(key, value), _SECONDS)
        return _spelled(_bits(key, value), _BITS)
    return value


def _bits(setting: str, value: Any) -> Decimal:
    match = _RATE.fullmatch(str(value))
    if match:
        number, prefix, unit = match.groups()
        rate = Decimal(number) * _PREFIXES[prefix.lower()]
        # The small b of 10Gb/s means bits only where the writer minds the case, and many write GB for Gb.
        if _OF_BITS.fullmatch(unit) or (prefix.isupper() and unit[0] == "b" and _OF_EITHER.fullmatch(unit)):
            return rate
        if _OF_BYTES.fullmatch(unit):
            return 8 * rate
        if _OF_EITHER.fullmatch(unit):
            raise BadInput(
                f"{setting}: {value} may mean bits or bytes. "
                f"Write {_spelled(rate, _BITS)} for bits, or {_spelled(8 * rate, _BITS)} for bytes."
            )
    raise BadInput(f"{setting}: {value} needs one of the units {', '.join(_BITS)}. Write 200mbit, say.")


def _seconds(setting: str, value: Any) -> Decimal:
    match = _DELAY.fullmatch("0ms" if value in (0, "0") else str(value))
    if not match:
        raise BadInput(f"{setting}: {value} needs one of the units {', '.join(_SECONDS)}. Write 5ms, say.")
    return Decimal(match[1]) * _SECONDS[match[2].lower()]


def _spelled(amount: Decimal, units: Mapping[str, Decimal]) -> str:
    """Write an amount in the largest unit that it reaches."""
    smallest, *larger = units
    unit = [smallest, *(name for name in larger if units[name] <= amount)][-1]
    return f"{(amount / units[unit]).normalize():f}{unit}"
