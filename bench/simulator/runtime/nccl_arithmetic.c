// The arithmetic of NCCL's reductions.
//
// The terms are taken in the order of the ranks, so every rank gets the same bits. As in NCCL, each partial
// result is rounded to the tensor's type, and a mean of floats divides its terms before it adds them.
#include "nccl.h"

#include <math.h>
#include <string.h>

#define BLOCK 1024  // elements that are reduced at a time, so that the result may overlap a term

const struct TypeFacts TYPES[TYPE_COUNT] = {
    {"int8", 1},    {"uint8", 1},   {"int32", 4},   {"uint32", 4},   {"int64", 8},       {"uint64", 8},
    {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}, {"float8_e4m3", 1}, {"float8_e5m2", 1},
};

typedef union {
    float value;
    uint32_t bits;
} Float;

// A float with fewer bits than float32 in both its exponent and its mantissa.
typedef struct {
    int exponent_bits, mantissa_bits;
    uint32_t largest;   // the bits of the largest finite value
    uint32_t infinity;  // or 0 if it has none
    bool saturates;
} Format;

static const Format HALF = {5, 10, 0x7bff, 0x7c00, false};
static const Format E4M3 = {4, 3, 0x7e, 0, true};
static const Format E5M2 = {5, 2, 0x7b, 0x7c, true};

static inline int bias_of(Format format) { return (1 << (format.exponent_bits - 1)) - 1; }
static inline uint32_t sign_of(Format format) { return 1u << (format.exponent_bits + format.mantissa_bits); }
static inline float power_of_two(int exponent) { return (Float){.bits = (127u + exponent) << 23}.value; }

// Drops the last bits of a number, and rounds to the nearest, or in a tie to the even one.
static inline uint32_t rounded(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

static inline float widened(uint32_t bits, Format format) {
    uint32_t magnitude = bits & (sign_of(format) - 1);
    float value;
    if (magnitude > format.largest)
        value = magnitude == format.infinity ? INFINITY : NAN;
    else if (magnitude >> format.mantissa_bits)
        value = (Float){.bits = magnitude << (23 - format.mantissa_bits)}.value * power_of_two(127 - bias_of(format));
    else
        value = magnitude * power_of_two(1 - bias_of(format) - format.mantissa_bits);
    return bits & sign_of(format) ? -value : value;
}

static inline uint32_t narrowed(float value, Format format) {
    if (isnan(value)) return sign_of(format) - 1;
    Float size = {fabsf(value)};
    uint32_t magnitude;
    if (size.value < power_of_two(1 - bias_of(format)))  // a subnormal number
        magnitude = rintf(size.value * power_of_two(bias_of(format) - 1 + format.mantissa_bits));
    else
        magnitude = rounded(size.bits - ((127u - bias_of(format)) << 23), 23 - format.mantissa_bits);
    if (magnitude > format.largest) magnitude = format.saturates ? format.largest : format.infinity;
    return signbit(value) ? magnitude | sign_of(format) : magnitude;
}

static inline float from_bfloat16(uint32_t bits) { return (Float){.bits = bits << 16}.value; }
static inline uint32_t to_bfloat16(float value) { return isnan(value) ? 0x7fc0 : rounded((Float){value}.bits, 16); }

#define AS_IT_IS(value) (value)
#define FROM_HALF(bits) widened(bits, HALF)
#define TO_HALF(value) narrowed(value, HALF)
#define FROM_E4M3(bits) widened(bits, E4M3)
#define TO_E4M3(value) narrowed(value, E4M3)
#define FROM_E5M2(bits) widened(bits, E5M2)
#define TO_E5M2(value) narrowed(value, E5M2)

// For each type: how it is stored, what it is computed in, and the conversions between the two.
#define FOR_EACH_TYPE(DO)                                          \
    DO(INT8, int8_t, int8_t, AS_IT_IS, AS_IT_IS)                   \
    DO(UINT8, uint8_t, uint8_t, AS_IT_IS, AS_IT_IS)                \
    DO(INT32, int32_t, int32_t, AS_IT_IS, AS_IT_IS)                \
    DO(UINT32, uint32_t, uint32_t, AS_IT_IS, AS_IT_IS)             \
    DO(INT64, int64_t, int64_t, AS_IT_IS, AS_IT_IS)                \
    DO(UINT64, uint64_t, uint64_t, AS_IT_IS, AS_IT_IS)             \
    DO(FLOAT32, float, float, AS_IT_IS, AS_IT_IS)                  \
    DO(FLOAT64, double, double, AS_IT_IS, AS_IT_IS)                \
    DO(BFLOAT16, uint16_t, float, from_bfloat16, to_bfloat16)      \
    DO(FLOAT16, uint16_t, float, FROM_HALF, TO_HALF)               \
    DO(FLOAT8_E4M3, uint8_t, float, FROM_E4M3, TO_E4M3)            \
    DO(FLOAT8_E5M2, uint8_t, float, FROM_E5M2, TO_E5M2)

// Defines the function that reduces up to a block of one type, from the element `first` on.
#define DEFINE_REDUCTION(TYPE, Stored, Computed, load, store)                                        \
    static void reduce_##TYPE(Stored *result, const Term *terms, int ranks, size_t first, int count, \
                              Reduction reduction) {                                                 \
        const bool is_float = TYPE >= FLOAT16;                                                       \
        Stored total[BLOCK], scaled[BLOCK];                                                          \
        for (int rank = 0; rank < ranks; rank++) {                                                   \
            const Stored *term = (const Stored *)terms[rank].values + first;                         \
            if (reduction == SCALED_SUM || (reduction == MEAN && is_float)) {                        \
                Computed factor = reduction == MEAN ? 1.0 / ranks : terms[rank].factor;              \
                for (int i = 0; i < count; i++) scaled[i] = store(load(term[i]) * factor);           \
                term = scaled;                                                                       \
            }                                                                                        \
            if (rank == 0)                                                                           \
                memcpy(total, term, count * sizeof(Stored));                                         \
            else if (reduction == PRODUCT)                                                           \
                for (int i = 0; i < count; i++) total[i] = store(load(total[i]) * load(term[i]));    \
            else if (reduction == MAXIMUM || reduction == MINIMUM)                                   \
                for (int i = 0; i < count; i++) {                                                    \
                    Computed held = load(total[i]), other = load(term[i]);                           \
                    bool is_better = reduction == MAXIMUM ? other > held : other < held;             \
                    if (is_better || held != held) total[i] = term[i]; /* any number beats NaN */    \
                }                                                                                    \
            else                                                                                     \
                for (int i = 0; i < count; i++) total[i] = store(load(total[i]) + load(term[i]));    \
        }                                                                                            \
        if (reduction == MEAN && !is_float)                                                          \
            for (int i = 0; i < count; i++) total[i] /= ranks;                                       \
        memcpy(result + first, total, count * sizeof(Stored));                                       \
    }
FOR_EACH_TYPE(DEFINE_REDUCTION)

void reduce(void *result, const Term *terms, int ranks, size_t count, Type type, Reduction reduction) {
    for (size_t first = 0; first < count; first += BLOCK) {
        int length = count - first < BLOCK ? count - first : BLOCK;
#define REDUCE_BLOCK(TYPE, Stored, Computed, load, store) \
    if (type == TYPE) reduce_##TYPE(result, terms, ranks, first, length, reduction);
        FOR_EACH_TYPE(REDUCE_BLOCK)
    }
}

double value_at(const void *address, Type type) {
#define LOAD(TYPE, Stored, Computed, load, store) \
    if (type == TYPE) return load(*(const Stored *)address);
    FOR_EACH_TYPE(LOAD)
    return NAN;
}
