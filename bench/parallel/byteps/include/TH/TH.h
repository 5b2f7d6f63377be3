// torch no longer has this header. BytePS names these types only in declarations it never defines.
#pragma once

struct THByteTensor;
struct THDoubleTensor;
struct THFloatTensor;
struct THIntTensor;
struct THLongTensor;
