"""claims.json: what a finished study asked, and how its claims came out."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from bench.records.files import CLAIMS
from bench.records.formats import read_json, write_json


@dataclass(frozen=True)
class Claim:
    text: str
    holds: bool

    def __str__(self) -> str:
        return f"{'holds' if self.holds else 'DOES NOT HOLD'}: {self.text}"


class Claims(msgspec.Struct, frozen=True):
    study: str
    about: str
    holding: list[str]
    failing: list[str]


def write_claims(folder: Path, claims: Claims) -> None:
    write_json(folder / CLAIMS, msgspec.to_builtins(claims))


def read_claims(folder: Path) -> Claims:
    return msgspec.convert(read_json(folder / CLAIMS), Claims)
