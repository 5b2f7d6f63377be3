"""What crosses a channel between two launchers, and what ends it."""

import math
import re
import socket
from contextlib import closing

import pytest
from support import (
    ROOT,
)

from bench.launch.cluster import protocol
from bench.launch.cluster.protocol import Channel
from bench.system.processes import Deadline

# torch's collectives on objects unpickle. Ours in bench.system.collectives, which have their names, do not.
_ON_OBJECTS = r"(gather|broadcast|scatter|send|recv)_object"
UNPICKLING = (
    r"import pickle|[ (]torch\.load\(|allow_pickle|(?<!class )\bListener\("
    rf"|\.\w*{_ON_OBJECTS}|from torch\S* import (.*|\([^)]*){_ON_OBJECTS}"
)


@pytest.fixture
def channel():
    """One whose other end is a bare socket."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as far,
        closing(Channel(server.accept()[0], 300)) as near,
    ):
        yield near, far


def test_a_message_arrives_as_it_was_sent(channel):
    near, far = channel
    sent = [
        protocol.Welcome("not UTF-8: \udcff", math.inf),
        protocol.Output("rank1", "é".encode()[:1]),
        protocol.Report([], protocol.Stop()),
    ]
    for message in sent:
        Channel(far, 300).send(message)
    assert [near.receive(Deadline(300)) for _ in sent] == sent


@pytest.mark.parametrize(
    "line",
    [b"220 hi", b"\xff", b"[]", b'{"type": "Other"}', b'{"type": "End", "status": "0", "error": null}'],
)
def test_a_line_that_is_no_message_ends_the_channel(channel, line):
    near, far = channel
    far.sendall(line + b"\n")
    assert (near.receive(Deadline(300)), near.lost) == (None, "is not Lockstep")


def test_nothing_from_another_host_is_unpickled():
    users = {path.name for path in ROOT.glob("bench/**/*.py") if re.search(UNPICKLING, path.read_text())}
    assert users == {
        "api.py",  # the caller's own function
        "formats.py",  # a local file, through an unpickler that cannot run code
        *("mailbox.py", "collation.py", "interception.py", "messages.py"),  # a check's private folder
        *("keeper.py", "bare.py"),  # the answer of the process's own child
        *("vision_data.py", "language_data.py"),  # they only write
    }
