from bench.system.tensors import by_name as by_name  # moved
from bench.system.tensors import differing as differing  # moved
from bench.system.tensors import fingerprint as fingerprint  # moved
from bench.system.tensors import fingerprints as fingerprints  # moved
