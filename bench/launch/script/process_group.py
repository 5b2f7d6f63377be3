from pathlib import Path
from typing import Any

from bench.probe.stand_ins import process_group


def install(probe: Any) -> None:
    def on_spawning() -> None:
        if not probe.spec.strategy.spawns:
            probe.relaunch(spawns=True)

    def joining(rank: int, world_size: int) -> Any:
        probe.on_process_group(rank, world_size)
        return probe.inside("init_process_group")

    store = Path(probe.spec.mailbox, f"store.{probe.spec.side}")
    process_group.install(store, probe.spec.launcher, probe.spec.side != "rank", on_spawning, joining)
