from bench.report.table import Hyperlink
from bench.report.table import escape_markdown as escape_markdown  # moved
from bench.report.table import print_table as print_table  # moved
from bench.report.table import to_csv as to_csv  # moved
from bench.report.table import to_markdown as to_markdown  # moved

Link = Hyperlink
