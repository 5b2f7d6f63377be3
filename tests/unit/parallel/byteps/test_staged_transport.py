"""Which stream and thread each part of a GPU's push to BytePS takes, on a mock of CUDA."""

import contextlib
import threading
from types import SimpleNamespace

import torch

from bench.parallel.byteps import transport
from bench.parallel.engine import EngineConfig
from bench.system import devices


def test_a_copy_for_byteps_and_its_wait_for_the_node_keep_off_the_compute_stream(monkeypatch):
    state, seen = threading.local(), []

    @contextlib.contextmanager
    def on(stream):
        state.stream = "side"
        yield
        state.stream = "compute"

    def note(what):
        return lambda *_, **__: seen.append(
            (what, getattr(state, "stream", "compute"), threading.current_thread() is main)
        )

    main, done = threading.current_thread(), SimpleNamespace(wait=lambda: None)
    monkeypatch.setattr(
        torch.cuda, "Event", lambda **_: SimpleNamespace(record=note("record"), synchronize=note("sync"))
    )
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(devices, "_side_stream", lambda device: SimpleNamespace(wait_event=note("wait")))
    monkeypatch.setattr(devices, "pinned_like", lambda tensor: SimpleNamespace(copy_=note("copy")))
    monkeypatch.setattr(transport.ChunkedTransport, "start_sum", lambda *_: note("push")() or done)
    monkeypatch.setattr(transport.ChunkedTransport, "_place", note("declare"))
    staged = transport.StagedTransport(None, EngineConfig(range(1), (1, 1), server_hosts=(2,)))
    staged.start_sum(
        SimpleNamespace(device=0, copy_=note("back")), "name", SimpleNamespace(wait=note("node"))
    ).wait()
    assert seen == [
        *((what, "compute", True) for what in ("declare", "record")),
        *((what, "side", False) for what in ("wait", "node", "copy", "record")),
        *((what, "compute", False) for what in ("sync", "push")),
        ("back", "compute", True),
    ]
