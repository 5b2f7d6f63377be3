from bench.probe.models import has_ddp as has_ddp  # moved
from bench.probe.models import unwrapped_model as unwrapped_model  # moved
from bench.probe.shards import is_ordinary as is_ordinary  # moved
from bench.verify.watch.trainee import NEEDS_REPLICAS as NEEDS_REPLICAS  # moved
from bench.verify.watch.trainee import require_whole_world as require_whole_world  # moved
