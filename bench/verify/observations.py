from bench.verify.ledger import Doubt as Doubt  # moved
from bench.verify.ledger import Note as Note  # moved
