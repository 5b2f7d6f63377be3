// A stand-in for libnuma, which BytePS uses only when a worker spans several PCIe switches.
#pragma once

struct bitmask;
static bitmask* const numa_all_nodes_ptr = nullptr;
static bitmask* const numa_no_nodes_ptr = nullptr;

inline int numa_max_node() { return 0; }
inline bitmask* numa_parse_nodestring(const char*) { return nullptr; }
inline void numa_bind(bitmask*) {}
inline void numa_set_interleave_mask(bitmask*) {}
inline void numa_set_preferred(int) {}
