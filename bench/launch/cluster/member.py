"""A job's member as the lead knows it, and what must be the same on all."""

import hashlib
import json
import socket
from dataclasses import dataclass
from pathlib import Path

from bench.config.fields import differences, identity_fields, to_fields
from bench.config.request import Request
from bench.errors import BadInput, as_typed
from bench.launch.cluster.addresses import LOOPBACK, chosen_address
from bench.launch.cluster.channel import Channel
from bench.launch.cluster.membership import Membership
from bench.launch.cluster.messages import MemberInfo
from bench.launch.placement import this_machine
from bench.system import environment


@dataclass(eq=False)
class Member:
    info: MemberInfo
    # The two ends of its connection to the lead.
    source_address: str = LOOPBACK
    lead_address: str = LOOPBACK
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.info.hostname})"


@dataclass(eq=False, kw_only=True)
class Follower(Member):
    channel: Channel


def local_info(membership: Membership, request: Request, scratch: Path) -> MemberInfo:
    settings = [identity_fields(to_fields(variant.config)) for variant in request.variants]
    try:
        address, error = chosen_address(request.config.interface), None
    except BadInput as refusal:
        address, error = None, str(refusal)
    return MemberInfo(
        index=membership.index,
        members=membership.members,
        node=membership.node,
        hostname=socket.gethostname(),
        machine=this_machine(),
        scratch=str(scratch),
        # A CPU wheel and a CUDA wheel of one release are different builds, too.
        versions={name: environment.machine()[name] for name in ("lockstep", "torch", "torchvision")},
        settings=settings[0],
        sweep_digest=hashlib.sha256(json.dumps(settings).encode()).hexdigest(),
        address=address,
        error=error,
    )


def mismatch(member: MemberInfo, lead: MemberInfo) -> str | None:
    """Why this member cannot be in the lead's job, as the rest of a sentence about it."""
    if member.error:
        return f"cannot take part: {member.error}"
    for name, expected in lead.versions.items():
        if (version := member.versions.get(name)) != expected:
            return f"has {name} {version}, and rank 0 has {expected}. Install the same on every host."
    if member.index is None:  # a server takes its settings from the lead
        return None
    fix = "Give every node the same command."
    if member.members != lead.members:
        return f"counts {member.members} members, and rank 0 counts {lead.members}. {fix}"
    if member.settings.keys() != lead.settings.keys():
        return "has other keys than rank 0. Install the same Lockstep on every host."
    for key, (value, expected) in differences(member.settings, lead.settings).items():
        return f"has {key}={as_typed(value)}, and rank 0 has {key}={as_typed(expected)}. {fix}"
    return None if member.sweep_digest == lead.sweep_digest else f"was given another sweep than rank 0. {fix}"
