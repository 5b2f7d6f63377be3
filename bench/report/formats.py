from bench.report.table import print_table as print_table  # moved
from bench.report.table import to_csv as to_csv  # moved
