"""`backend.release`: an older BytePS, whose "average" is the sum. It divides out of place, and drops that."""

from dataclasses import replace

from bench.config.schema import Config
from bench.errors import BadInput
from bench.parallel.backend import Backend
from bench.parallel.byteps.patching import PATCHES
from bench.parallel.byteps.runtime import BytePS
from bench.system.releases import Release

RELEASE = Release("byteps", "0.2.5.post1", "78a8f581c8db6c4c6d9044f88f7d6f6c15757f5d56a7912449dec5aa94c4c7a7")


def with_summing_release(backend: Backend, config: Config) -> Backend:
    """Return the backend with that release in place of the usual one."""
    runtime = backend.runtime
    if not isinstance(runtime, BytePS) or runtime.tuned:
        raise BadInput(
            f"backend.release={RELEASE.version} is for BytePS's own wrappers. "
            "Use backend=byteps_ddp or byteps_optimizer."
        )
    accumulates = config.samples_per_step > config.batch_size * config.world_size
    if config.backend.name == "byteps_ddp" and accumulates:
        raise BadInput(
            f"backend.release={RELEASE.version} has no no_sync(), so byteps_ddp cannot accumulate. "
            "Use backend=byteps_optimizer."
        )
    patches = tuple(patch for patch in PATCHES if patch.stem != "09-integral-type")
    build = replace(runtime.build, release=RELEASE, patches=patches)
    return replace(backend, runtime=replace(runtime, build=build))
