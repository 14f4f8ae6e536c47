// Scattered additions to a table that is too large for each worker to have a copy of it.
//
// If the launch has made one f64 copy for all workers, a worker sorts its terms into buckets by address, and
// adds a full bucket under the lock of its addresses. So the additions are plain ones, and their cache misses
// overlap. If there are too few terms to pay even for that copy, they are added atomically.

#include "pool.h"

#define STRIPES 64
#define BUCKET_TERMS 256
#define AHEAD 32 // How many terms before its addition an element is prefetched.

typedef struct {
    double *element;
    double value;
} Term;

struct Buckets {
    uint32_t counts[STRIPES];
    Term terms[STRIPES][BUCKET_TERMS];
};

static struct {
    alignas(CACHE_LINE_PAIR) int32_t held;
} stripe_locks[STRIPES];

// A child process has no thread that could hold a lock.
static void reset_stripes(void) {
    for (int64_t stripe = 0; stripe < STRIPES; stripe++)
        stripe_locks[stripe].held = 0;
}

// Each page belongs to one stripe. The higher bits keep rows of a power of two from sharing one.
static uint64_t stripe_of(const double *element) {
    uintptr_t page = (uintptr_t)element >> 12;
    return (page ^ page >> 6 ^ page >> 12) % STRIPES;
}

NOINLINE
static void add_locked(uint64_t stripe, const Term *terms, int64_t count) {
    int32_t *held = &stripe_locks[stripe].held;
    for (int64_t n = 0; n < min(count, AHEAD); n++)
        __builtin_prefetch(terms[n].element, 1);
    while (__atomic_exchange_n(held, 1, ACQUIRE))
        sched_yield();
    for (int64_t n = 0; n < count; n++) {
        if (n + AHEAD < count)
            __builtin_prefetch(terms[n + AHEAD].element, 1);
        *terms[n].element += terms[n].value;
    }
    __atomic_store_n(held, 0, RELEASE);
}

static void add_to_bucket(Buckets *buckets, double *element, double value) {
    uint64_t stripe = stripe_of(element);
    if (!buckets)
        return add_locked(stripe, &(Term){element, value}, 1);
    uint32_t count = buckets->counts[stripe];
    buckets->terms[stripe][count].element = element;
    buckets->terms[stripe][count].value = value;
    if (++count == BUCKET_TERMS)
        add_locked(stripe, buckets->terms[stripe], count);
    buckets->counts[stripe] = count % BUCKET_TERMS;
}

// Adds what is left in the buckets, and frees them.
static void flush_buckets(AccumulatorCache *cache) {
    if (!cache->buckets)
        return;
    for (uint64_t stripe = 0; stripe < STRIPES; stripe++)
        add_locked(stripe, cache->buckets->terms[stripe], cache->buckets->counts[stripe]);
    free(cache->buckets);
}

// Adds a record of `length` floats of `size` bytes for each of some lanes, by the end of the job. Scalar n of
// a lane is at `values[n * lanes + lane]`. A zero is not added, so an idle lane may have any address. If
// `origin` is not 0, it is that of the shared copy, as in `kernel.scratch`.
static void scatter_add(AccumulatorCache *cache, const uintptr_t *addresses, const double *values,
                        int64_t lanes, int64_t length, int64_t size, uintptr_t origin) {
    if (origin && !cache->buckets && (cache->buckets = malloc(sizeof(Buckets))))
        memset(cache->buckets->counts, 0, sizeof cache->buckets->counts);
    for (int64_t lane = 0; !origin && lane < lanes; lane++)
        __builtin_prefetch((void *)addresses[lane], 1);
    for (int64_t lane = 0; lane < lanes; lane++)
        for (int64_t n = 0; n < length; n++) {
            uintptr_t address = addresses[lane] + n * size;
            double value = values[n * lanes + lane];
            if (value == 0.0)
                continue;
            if (origin)
                add_to_bucket(cache->buckets, (double *)(origin + (address << (size == 4))), value);
            else if (size == 4)
                buffered_add(cache, (float *)address, (float)value, ANY_THREAD);
            else
                __atomic_fetch_add((double *)address, value, RELAXED);
        }
}
