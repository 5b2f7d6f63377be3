from bench.report.columns import FORMATS as FORMATS  # moved
from bench.report.columns import cells
from bench.report.columns import launch_table as launch_table  # moved
from bench.report.columns import sweep_table as sweep_table  # moved

metrics = cells
