from bench.config.hydra_config import Variant as Variant  # moved
from bench.config.hydra_config import alternatives as _alternatives  # moved  # noqa: F401
from bench.config.hydra_config import compose as compose  # moved
from bench.config.hydra_config import group_options as group_options  # moved
from bench.config.hydra_config import key_of as key_of  # moved
from bench.config.hydra_config import single as single  # moved
from bench.config.hydra_config import sweep as sweep  # moved
from bench.config.schema import CONF as CONF  # moved
