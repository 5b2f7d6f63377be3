from bench.probe.shards import Piece as Piece  # moved
from bench.probe.shards import Shard as Shard  # moved
