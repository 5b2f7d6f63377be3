from made_up_evidence import judged as judged  # moved
from made_up_evidence import mix as mix  # moved
from made_up_evidence import step as step  # moved
