# @package _global_
# CPU used in five idle seconds, in percent of a core.
experiment:
  name: idle
  quick:
    - -- idle
  full:
    - -- idle
