"""What `python -m bench network` measures, and which hosts stand out in it.

`outliers` needs only the figures. The rest runs in the ranks that `bench.launch.network_test` starts.
"""
