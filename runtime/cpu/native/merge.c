// The job behind `merge` of runtime/cpu/pool.py, which ends a privatized sum: it adds the workers' private
// f64 copies to an array, and zeroes them. It is compiled once for each ELEMENT_BITS, 32 and 64.
//
// An element whose sum is zero is not written. It may lie in a gap of a strided view, where another thread is
// entitled to be writing. Nor are vectors of terms that are zero already, so that what a worker has not
// touched stays in every core's cache.

#include "job.h"

#if ELEMENT_BITS == 32
#define ELEMENT float
#define MASKED_STORE "llvm.masked.store.v8f32.p0"
#else
#define ELEMENT double
#define MASKED_STORE "llvm.masked.store.v8f64.p0"
#endif

#define CHUNK_ELEMENTS 2048
#define LANES 8

typedef ELEMENT Element [[gnu::aligned(1)]]; // A user's array may be unaligned.
typedef ELEMENT Elements __attribute__((ext_vector_type(LANES), aligned(1)));
typedef double Sums __attribute__((ext_vector_type(LANES), aligned(8)));
typedef bool Mask __attribute__((ext_vector_type(LANES)));

typedef struct {
    Element *target;
    int64_t count;
    double *scratch; // The first copy.
    int64_t stride;  // From one copy to the next, in bytes.
    int64_t copies;  // At least 1.
} MergeArguments;

// Stores only the lanes of the mask. C has no word for that, so this names LLVM's intrinsic.
void masked_store(Elements values, Elements *target, int32_t alignment, Mask mask) __asm__(MASKED_STORE);

static Mask nonzero(Sums sums) { return __builtin_convertvector(sums != 0.0, Mask); }

// Merges the LANES elements from number `k` on.
static void merge_vector(const MergeArguments *merge, int64_t k) {
    Sums total = 0.0;
    char *copy = (char *)&merge->scratch[k];
    for (int64_t n = 0; n < merge->copies; n++, copy += merge->stride) {
        Sums terms = *(Sums *)copy;
        if (__builtin_reduce_or(nonzero(terms)))
            *(Sums *)copy = 0.0;
        total += terms;
    }
    Mask changed = nonzero(total);
    if (!__builtin_reduce_or(changed))
        return;
    Elements *target = (Elements *)&merge->target[k];
    Elements merged = __builtin_convertvector(__builtin_convertvector(*target, Sums) + total, Elements);
    if (__builtin_reduce_and(changed))
        *target = merged;
    else
        masked_store(merged, target, 1, changed);
}

// Merges element number `k`.
static void merge_scalar(const MergeArguments *merge, int64_t k) {
    double total = 0.0;
    char *copy = (char *)&merge->scratch[k];
    for (int64_t n = 0; n < merge->copies; n++, copy += merge->stride) {
        total += *(double *)copy;
        *(double *)copy = 0.0;
    }
    if (total != 0.0)
        merge->target[k] = (Element)(merge->target[k] + total);
}

int32_t merge_copies(const void *arguments, WorkerContext *context, int64_t, int64_t) {
    MergeArguments merge = *(const MergeArguments *)arguments;
    __builtin_assume(merge.copies > 0);
    int64_t chunks = (uint64_t)(merge.count + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS;
    for (int64_t chunk; (chunk = context->take(context, chunks)) >= 0;) {
        int64_t k = chunk * CHUNK_ELEMENTS, end = min(k + CHUNK_ELEMENTS, merge.count);
        for (; k + LANES <= end; k += LANES)
            merge_vector(&merge, k);
        for (; k < end; k++)
            merge_scalar(&merge, k);
    }
    return 0;
}
