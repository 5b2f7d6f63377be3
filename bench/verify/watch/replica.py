from bench.verify.watch.trainee import GATHERED as GATHERED  # moved
from bench.verify.watch.trainee import NEEDS_REPLICAS as NEEDS_REPLICAS  # moved
from bench.verify.watch.trainee import Trainee as Trainee  # moved
from bench.verify.watch.trainee import layout as layout  # moved
from bench.verify.watch.trainee import require_whole_world as require_whole_world  # moved

Replica = Trainee
