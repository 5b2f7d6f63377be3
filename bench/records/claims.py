from bench.records.formats import read_claims as read_claims  # moved
from bench.records.formats import write_claims as write_claims  # moved
from bench.records.schema import Claim as Claim  # moved
from bench.records.schema import Claims as Claims  # moved
