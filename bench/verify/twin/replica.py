"""The hashes by which a rank's copy of the model is held against the other ranks'.

What trains must be equal on all ranks. Anything else may differ with no harm, as an average does that was
copied before the broadcast. It can only explain a wrong gradient, and only if it was used on the way to one.
"""

from collections.abc import Collection

from torch import nn

from bench.probe.private.modules import is_norm, own_buffers, own_parameters
from bench.probe.shards import Shard
from bench.system.tensors import fingerprint
from bench.verify.evidence import Hashes
from bench.verify.evidence.twin import RankUpdate


class ReplicaHashes:
    """Collects the hashes of one step."""

    def __init__(self) -> None:
        self.called: set[int] = set()  # the ids of modules
        self._shards: dict[str, Shard] = {}  # all that each rank has the whole of
        self._names: dict[int, str] = {}  # by the id of a tensor
        self._hashes: Hashes = {}
        self._in_training: set[str] = set()  # an evaluation may run on other weights that were swapped in
        self._used: set[str] = set()
        self._used_before_a_pass: set[str] = set()

    def on_sync(self, shards: dict[str, Shard], hashes: Hashes, is_evaluation: bool) -> None:
        whole = {name: shard for name, shard in shards.items() if not shard.is_sharded}
        self._shards |= whole
        self._names |= {id(shard.held): name for name, shard in whole.items()}
        self._hashes |= {name: hashes[name] for name in whole}
        self.called.clear()
        if not is_evaluation:
            self._in_training.update(whole)

    def on_first_call(self, module: nn.Module) -> None:
        """Note a module's own tensors as used. Its buffers are hashed now, after DDP's broadcast of them."""
        self.called.add(id(module))
        is_by_batch = is_norm(module) and module.training
        buffers = {} if is_by_batch else own_buffers(module)
        for key, tensor in (own_parameters(module) | buffers).items():
            name = self._names.get(id(tensor))
            if name and name not in self._used:
                self._used.add(name)
                if key in buffers:
                    self._hashes[name] = fingerprint(tensor)

    def on_pass_end(self) -> None:
        self._used_before_a_pass |= self._used

    def rehash(self, names: Collection[str]) -> None:
        """Take these tensors as they are now."""
        for name in self._shards.keys() & names:
            self._hashes[name] = fingerprint(self._shards[name].weights.values)

    def fill_in(self, update: RankUpdate, held: Collection[int], reached: Collection[str]) -> None:
        """Sort the hashes, given the ids of the optimizers' tensors and the names that got a gradient."""
        update.evidence.buffers = {}
        for name, shard in self._shards.items():
            trains = shard.held.requires_grad and (id(shard.held) in held or name in reached)
            if trains and name in self._in_training:
                update.evidence.weights[name] = self._hashes[name]
            elif name in self._used_before_a_pass:
                table = update.evidence.buffers if shard.is_buffer else update.frozen
                table[name] = self._hashes[name]
