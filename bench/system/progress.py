from bench.system.console import Advance as Advance  # moved
from bench.system.console import print_stderr as print_stderr  # moved
from bench.system.console import progress as progress  # moved
