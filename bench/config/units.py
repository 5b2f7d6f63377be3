from bench.config.links import canonical as canonical  # moved
from bench.config.links import delay_of as delay_of  # moved
from bench.config.links import rate_of as rate_of  # moved
