"""Rates and delays as people write them, and the one spelling by which they are compared."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from bench.errors import BadInput

_BITS = {"kbit": Decimal("1e3"), "mbit": Decimal("1e6"), "gbit": Decimal("1e9")}
_SECONDS = {"us": Decimal("1e-6"), "ms": Decimal("1e-3"), "s": Decimal(1)}
_PREFIXES = {prefix: Decimal(1000) ** power for power, prefix in enumerate("kmgt", 1)}
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?) ?"
_RATE = re.compile(rf"{_NUMBER}([kmgt])(.*)", re.IGNORECASE)
_DELAY = re.compile(rf"{_NUMBER}(us|ms|s)(?:/s)?", re.IGNORECASE)
# After the prefix: 10G, 10gbit, 10 Gbit/s, 25GbE, 10GigE and 10Gbps.
_OF_BITS = re.compile(r"(?i:bits?(/s|/sec|ps)?|be|ige)?|bps")
_OF_BYTES = re.compile(r"bytes?(/s|/sec|ps)?", re.IGNORECASE)
_OF_EITHER = re.compile(r"b(/s|/sec|ps)?", re.IGNORECASE)


def rate_of(setting: str, value: Any, most: str = "10gbit") -> float:
    """In bits a second. `setting` is the KEY=VALUE that holds `value`, for messages."""
    if not _bits(setting, "1mbit") <= (rate := _bits(setting, value)) <= _bits(setting, most):
        raise BadInput(f"{setting}: {value} is out of range. Use from 1mbit to {most}.")
    return float(rate)


def delay_of(setting: str, value: Any) -> float:
    if (seconds := _seconds(setting, value)) > 1:
        raise BadInput(f"{setting}: {value} is out of range. Use from 0ms to 1s.")
    return float(seconds)


def canonical(key: str, value: Any) -> Any:
    """The value of `link`, `link_delay` or `link_changes`, so that 1000Mbps and 1gbit are equal."""
    if isinstance(value, list):
        return [canonical(key, item) for item in value]
    if isinstance(value, dict):
        return {name: canonical(name, item) if name == "link" else item for name, item in value.items()}
    with suppress(BadInput):  # which a run raises when it is prepared
        if key == "link_delay":
            return _spelled(_seconds(key, value), _SECONDS)
        return _spelled(_bits(key, value), _BITS)
    return value


def _bits(setting: str, value: Any) -> Decimal:
    if match := _RATE.fullmatch(str(value)):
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
    if match := _DELAY.fullmatch("0ms" if value in (0, "0") else str(value)):
        return Decimal(match[1]) * _SECONDS[match[2].lower()]
    raise BadInput(f"{setting}: {value} needs one of the units {', '.join(_SECONDS)}. Write 5ms, say.")


def _spelled(amount: Decimal, units: Mapping[str, Decimal]) -> str:
    smallest, *larger = units
    unit = [smallest, *(name for name in larger if units[name] <= amount)][-1]
    return f"{(amount / units[unit]).normalize():f}{unit}"
