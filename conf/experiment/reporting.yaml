# @package _global_
# python -m bench report, on copies of the published runs, each with its own seed and so its own rows.
experiment:
  name: reporting
  quick:
    - -- report runs=10000
  full:
    - repeats=3 -- report runs=10000
