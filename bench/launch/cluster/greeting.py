"""What a member tells the lead of itself, and what must be the same on all."""

import hashlib
import json
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from bench.config.fields import Fields, differences, to_fields, work_of
from bench.config.request import Request
from bench.errors import BadInput, as_typed
from bench.launch.cluster.addresses import chosen_address
from bench.launch.cluster.membership import Membership
from bench.launch.placement import Machine, this_machine
from bench.system import environment


@dataclass(frozen=True)
class Greeting:
    index: int | None
    members: int
    node: str
    hostname: str
    machine: Machine
    scratch: str
    versions: dict[str, str]
    work: Fields  # of the first run
    all_work: str  # a digest of every run's
    address: str | None  # of the card that the user chose
    trouble: str | None

    @classmethod
    def of(cls, membership: Membership, request: Request, scratch: Path) -> Self:
        works = [work_of(to_fields(variant.config)) for variant in request.variants]
        try:
            address, trouble = chosen_address(request.config.interface), None
        except BadInput as error:
            address, trouble = None, str(error)
        return cls(
            index=membership.index,
            members=membership.members,
            node=membership.node,
            hostname=socket.gethostname(),
            machine=this_machine(),
            scratch=str(scratch),
            # A CPU wheel and a CUDA wheel of one release are different builds, too.
            versions={name: environment.machine()[name] for name in ("lockstep", "torch", "torchvision")},
            work=works[0],
            all_work=hashlib.sha256(json.dumps(works).encode()).hexdigest(),
            address=address,
            trouble=trouble,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), machine=Machine.from_json(fields["machine"]))

    def objection(self, lead: "Greeting") -> str | None:
        """Why this member cannot be in the lead's job, as the rest of a sentence about it."""
        if self.trouble:
            return f"cannot take part: {self.trouble}"
        for name, version in lead.versions.items():
            if (own := self.versions.get(name)) != version:
                return f"has {name} {own}, and rank 0 has {version}. Install the same on every host."
        if self.index is None:  # a server takes its settings from the lead
            return None
        same = "Give every node the same command."
        if self.members != lead.members:
            return f"counts {self.members} members, and rank 0 counts {lead.members}. {same}"
        if self.work.keys() != lead.work.keys():
            return "has other keys than rank 0. Install the same Lockstep on every host."
        for key, (own, leads) in differences(self.work, lead.work).items():
            return f"has {key}={as_typed(own)}, and rank 0 has {key}={as_typed(leads)}. {same}"
        return None if self.all_work == lead.all_work else f"was given another sweep than rank 0. {same}"
