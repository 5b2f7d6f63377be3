// A stand-in for NCCL. BytePS calls a collective only when a worker has several processes,
// which this build does not support: those calls fail, and BytePS then aborts.
#pragma once

enum ncclResult_t { ncclSuccess, ncclInvalidUsage };
enum ncclRedOp_t { ncclSum };
enum ncclDataType_t { ncclInt8, ncclUint8, ncclInt32, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64 };
using ncclComm_t = struct ncclComm*;
struct ncclUniqueId {
  char internal[128];
};

inline ncclResult_t ncclGroupStart() { return ncclSuccess; }
inline ncclResult_t ncclGroupEnd() { return ncclSuccess; }
inline ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}
inline ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId, int) {
  *comm = nullptr;
  return ranks == 1 ? ncclSuccess : ncclInvalidUsage;
}

#define LOCKSTEP_FAILS(name)   \
  template <class... Args>     \
  ncclResult_t name(Args...) { \
    return ncclInvalidUsage;   \
  }
LOCKSTEP_FAILS(ncclAllGather)
LOCKSTEP_FAILS(ncclBroadcast)
LOCKSTEP_FAILS(ncclReduce)
LOCKSTEP_FAILS(ncclReduceScatter)
#undef LOCKSTEP_FAILS

inline const char* ncclGetErrorString(ncclResult_t) {
  return "this BytePS was built without NCCL and needs BYTEPS_LOCAL_SIZE=1";
}
