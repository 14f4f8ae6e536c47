// The job behind runtime/cpu/strided.py, which copies or adds one strided array to another of the same shape,
// and converts its scalars as a kernel would.

#include "job.h"

#define MOST_AXES 64 // As in NumPy.
#define CHUNK_SCALARS 8192

typedef struct {
    int64_t kind; // 'f', 'i', 'u' or 'b'
    int64_t size;
} Scalar;

typedef struct {
    int64_t extent, target_stride, source_stride;
} Axis;

typedef struct {
    char *target;
    const char *source;
    Scalar target_scalar, source_scalar;
    int64_t adds; // Nonzero to add, which only floats do.
    int64_t count;
    int64_t rank; // At least 1.
    Axis axes[];  // The innermost comes first.
} StridedArguments;

// A user's array may be unaligned.
#define AT(Type, address) (((struct [[gnu::packed]] { Type value; } *)(address))->value)

// The bits of a scalar, extended as its kind says.
static int64_t load_integer(const char *source, Scalar scalar) {
    uint64_t bits = scalar.size == 8   ? AT(uint64_t, source)
                    : scalar.size == 4 ? AT(uint32_t, source)
                    : scalar.size == 2 ? AT(unsigned short, source)
                                       : AT(unsigned char, source);
    int64_t unused = 64 - 8 * scalar.size;
    return scalar.kind == 'i' ? (int64_t)(bits << unused) >> unused : (int64_t)bits;
}

static void store_integer(char *target, int64_t size, int64_t value) {
    if (size == 8)
        AT(int64_t, target) = value;
    else if (size == 4)
        AT(int32_t, target) = value;
    else if (size == 2)
        AT(short, target) = value;
    else
        *target = value;
}

// A float, truncated and saturated. NaN gives 0.
static int64_t to_integer(double value, Scalar scalar) {
    bool is_signed = scalar.kind == 'i';
    uint64_t most = ~(uint64_t)0 >> (64 - 8 * scalar.size + is_signed);
    double beyond = 2.0 * (double)(most / 2 + 1); // A power of two, and so exact.
    if (value >= beyond)
        return most;
    if (!is_signed)
        return value > 0 ? (uint64_t)value : 0;
    return value <= -beyond ? (int64_t)~most : value == value ? (int64_t)value : 0;
}

// Copies one scalar, unless both types are floats.
static void convert(char *target, Scalar to, const char *source, Scalar from) {
    if (from.kind == 'f') {
        double value = from.size == 4 ? AT(float, source) : AT(double, source);
        return store_integer(target, to.size, to.kind == 'b' ? value != 0 : to_integer(value, to));
    }
    int64_t value = load_integer(source, from);
    if (to.kind != 'f')
        store_integer(target, to.size, to.kind == 'b' ? value != 0 : value);
    else if (to.size == 4)
        AT(float, target) = from.kind == 'i' ? (float)value : (float)(uint64_t)value;
    else
        AT(double, target) = from.kind == 'i' ? (double)value : (double)(uint64_t)value;
}

#define EACH(statement)                                                                                      \
    for (; count > 0; count--, target += axis.target_stride, source += axis.source_stride)                   \
    statement

// Takes eight floats at a time while the target is contiguous, and the source is that too or one scalar.
#define FLOATS(Target, Source)                                                                               \
    do {                                                                                                     \
        typedef Target Targets __attribute__((ext_vector_type(8)));                                          \
        typedef Source Sources __attribute__((ext_vector_type(8)));                                          \
        typedef typeof((Target)0 + (Source)0) Sums __attribute__((ext_vector_type(8)));                      \
        int64_t step = axis.source_stride;                                                                   \
        bool is_dense = axis.target_stride == sizeof(Target) && (step == sizeof(Source) || step == 0);       \
        for (; is_dense && count >= 8; count -= 8, target += sizeof(Targets), source += 8 * step) {          \
            Sums value = __builtin_convertvector(step ? AT(Sources, source) : AT(Source, source), Sums);     \
            if (adds)                                                                                        \
                value += __builtin_convertvector(AT(Targets, target), Sums);                                 \
            AT(Targets, target) = __builtin_convertvector(value, Targets);                                   \
        }                                                                                                    \
        EACH(AT(Target, target) = adds ? AT(Target, target) + AT(Source, source) : AT(Source, source));      \
    } while (0)

// Does `count` scalars along the innermost axis.
static void do_row(const StridedArguments *job, char *target, const char *source, int64_t count) {
    Scalar to = job->target_scalar, from = job->source_scalar;
    Axis axis = job->axes[0];
    bool adds = job->adds;
    if (to.kind != 'f' || from.kind != 'f')
        EACH(convert(target, to, source, from));
    else if (to.size == 4 && from.size == 4)
        FLOATS(float, float);
    else if (to.size == 4)
        FLOATS(float, double);
    else if (from.size == 4)
        FLOATS(double, float);
    else
        FLOATS(double, double);
}

// Does the scalars from number `first` on, as far as `end`.
static void do_range(const StridedArguments *job, int64_t first, int64_t end) {
    const Axis *axes = job->axes;
    int64_t index[MOST_AXES], rest = first;
    char *target = job->target;
    const char *source = job->source;
    for (int64_t n = 0; n < job->rank; rest /= axes[n++].extent) {
        index[n] = rest % axes[n].extent;
        target += index[n] * axes[n].target_stride;
        source += index[n] * axes[n].source_stride;
    }
    while (first < end) {
        int64_t step = min(axes[0].extent - index[0], end - first);
        do_row(job, target, source, step);
        first += step;
        for (int64_t n = 0; n < job->rank; n++, step = 1) { // Count on, and carry.
            bool carries = index[n] + step == axes[n].extent;
            step = carries ? -index[n] : step;
            index[n] += step;
            target += step * axes[n].target_stride;
            source += step * axes[n].source_stride;
            if (!carries)
                break;
        }
    }
}

int32_t transfer(const void *arguments, WorkerContext *context, int64_t, int64_t) {
    const StridedArguments *job = arguments;
    int64_t chunks = (uint64_t)(job->count + CHUNK_SCALARS - 1) / CHUNK_SCALARS;
    for (int64_t chunk; (chunk = context->take(context, chunks)) >= 0;)
        do_range(job, chunk * CHUNK_SCALARS, min((chunk + 1) * CHUNK_SCALARS, job->count));
    return 0;
}
