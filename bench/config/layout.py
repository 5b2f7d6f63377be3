"""The nodes and ranks of a config that leaves them open."""

from dataclasses import dataclass, replace

from bench.config.schema import Config
from bench.config.validate import validate
from bench.errors import BadInput, as_typed


@dataclass(frozen=True)
class Allocation:
    """What another launcher has started."""

    ranks_per_node: tuple[int, ...]
    server_hosts: int = 0


def resolve_layout(config: Config, allocation: Allocation | None = None) -> Config:
    """A validated config. An unset `nodes` or `nproc_per_node` becomes the allocation's, or the default."""
    nodes, per_node = config.nodes, config.nproc_per_node
    if config.gpus:
        if config.device == "cpu" or per_node not in (None, config.gpus) or isinstance(nodes, list):
            other = "device" if config.device == "cpu" else "nodes" if per_node is None else "nproc_per_node"
            raise BadInput(
                f"gpus={config.gpus} is short for device=cuda nproc_per_node={config.gpus}, and does not go "
                f"with {other}={as_typed(getattr(config, other))}. Leave one of them out."
            )
        config, per_node = replace(config, device="cuda"), config.gpus
    if nodes is None and isinstance(per_node, list):
        nodes = len(per_node)
    elif nodes is None:
        nodes = len(allocation.ranks_per_node) if allocation else 1 if config.gpus else Config.nodes
    if per_node is None:
        per_node = Config.nproc_per_node
        if allocation and type(nodes) is int and 0 < nodes <= len(allocation.ranks_per_node):
            counts = allocation.ranks_per_node[:nodes]
            per_node = counts[0] if len(set(counts)) == 1 else list(counts)
    config = replace(config, nodes=nodes, nproc_per_node=per_node)
    validate(config)
    if allocation and config.servers is None:
        if not allocation.server_hosts:
            return replace(config, backend=replace(config.backend, colocate=True))
        colocated = len(config.ranks_per_node) if config.backend.colocate else 0
        return replace(config, servers=colocated + allocation.server_hosts)
    return config
