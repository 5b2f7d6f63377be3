# @package _global_
# python -m bench backend=byteps nodes=2, with BytePS built.
experiment:
  name: startup
  quick:
    - -- startup
  full:
    - repeats=3 -- startup
