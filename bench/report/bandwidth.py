from bench.report.columns import FORMATS as FORMATS  # moved
from bench.report.scaling import Bandwidth as Bandwidth  # moved
