"""What `python -m bench network` measures, and which hosts stand out in it.

- `links` measures bandwidth and latency between all pairs of hosts.
- `collectives` times all-reduce, all-gather and reduce-scatter by size.
- `compute` measures each rank's speed.
- `outliers` names the hosts that stand out. It needs only the figures, and no ranks.

The first three run in ranks that have joined a process group, which `bench.launch.network_test` starts.
"""
