// Atomic additions to f32 elements that stay accurate however many there are.
//
// A term of at least 1/128 of its element is added at once, and loses less than 1e-5 of itself. Smaller ones
// would come to be ignored, so a worker sums them in f64 in its AccumulatorCache, a hash table by address,
// and flushes those sums when it leaves the job.
//
// A thread of a kernel must see its own additions to an element that it has to itself. So terms are buffered
// only once two threads have added to the element: to read it or store to it would then be a race. Until then
// they are added at once, by compensated summation, and the cache keeps only the rounding error, for the next
// term.

#include "pool.h"

#define ANY_THREAD (-1) // As in machine.buffered_add.
#define SMALL_TERM_RATIO 128.0f

// The table grows fourfold from the first size to the second, so that its cost follows the job's.
#define MIN_LOG2_CAPACITY 5
#define MAX_LOG2_CAPACITY 21
#define FIBONACCI_MULTIPLIER 0x9e3779b97f4a7c15 // 2^64 over the golden ratio.

typedef struct CacheEntry {
    float *element; // NULL if the entry is empty.
    int64_t thread; // The one thread that has added to the element, or ANY_THREAD.
    double pending; // With one thread, its compensation term. Otherwise the sum of the buffered terms.
} CacheEntry;

static float load_relaxed(const float *element) {
    float value;
    __atomic_load(element, &value, RELAXED);
    return value;
}

// Adds the buffered terms to their elements, and frees the entries. Compensation terms are dropped.
NOINLINE
static void flush_cache(AccumulatorCache *cache) {
    CacheEntry *entries = cache->entries;
    if (!entries)
        return;
    uint64_t capacity = (uint64_t)1 << cache->log2_capacity;
    for (uint64_t slot = 0; slot < capacity; slot++)
        if (entries[slot].thread == ANY_THREAD)
            __atomic_fetch_add(entries[slot].element, (float)entries[slot].pending, RELAXED);
    free(entries);
}

// Flushes the cache and starts a larger one, of which half may be filled. Gives false if there is no memory.
// A flush rounds each element once, so it must be rare.
NOINLINE
static bool renew_cache(AccumulatorCache *cache) {
    flush_cache(cache);
    cache->log2_capacity = min(max(cache->log2_capacity + 2, MIN_LOG2_CAPACITY), MAX_LOG2_CAPACITY);
    uint64_t capacity = (uint64_t)1 << cache->log2_capacity;
    cache->entries = calloc(capacity, sizeof(CacheEntry));
    cache->room = cache->entries ? capacity / 2 : 0;
    return cache->entries != NULL;
}

// The element's entry, which is made for `thread` if there is none. Gives NULL if there is no memory for it.
// The table uses Fibonacci hashing and linear probing.
static CacheEntry *find_entry(AccumulatorCache *cache, float *element, int64_t thread) {
    if (cache->room == 0 && !renew_cache(cache))
        return NULL;
    int64_t shift = 64 - cache->log2_capacity;
    uint64_t mask = ~(uint64_t)0 >> shift;
    uint64_t slot = (uintptr_t)element / sizeof(float) * FIBONACCI_MULTIPLIER >> shift;
    for (;; slot = (slot + 1) & mask) {
        CacheEntry *entry = &cache->entries[slot];
        if (entry->element == element)
            return entry;
        if (!entry->element) {
            entry->element = element;
            entry->thread = thread;
            cache->room--;
            return entry;
        }
    }
}

// Adds the term and the entry's compensation term to the element, and keeps the new rounding error.
// Gives the old value.
static float compensated_add(CacheEntry *entry, float *element, float term, bool alone) {
    double compensation = entry->pending;
    for (;;) {
        float old = load_relaxed(element);
        // One that is too large for the element is from before a store or an overflow.
        bool plausible = __builtin_fabs(compensation) * 0x1p22 < __builtin_fabs(old);
        double exact = old + (term + (plausible ? compensation : 0.0));
        float rounded = (float)exact, expected = old;
        if (alone)
            *element = rounded;
        else if (!__atomic_compare_exchange(element, &expected, &rounded, false, SEQ_CST, RELAXED))
            continue;
        entry->pending = exact - rounded;
        return old;
    }
}

// Adds the term with one rounding, and gives the old value.
static float direct_add(float *element, float term, bool alone) {
    if (!alone)
        return __atomic_fetch_add(element, term, SEQ_CST);
    float old = *element;
    *element = old + term;
    return old;
}

// `buffered_add` for a term that is small beside `old`, the element's value. It is a function of its own so
// that other terms need no stack frame.
NOINLINE
static float add_small(AccumulatorCache *cache, float *element, float term, int64_t thread, float old) {
    CacheEntry *entry = find_entry(cache, element, thread);
    if (!entry)
        return direct_add(element, term, cache->workers == 1);
    if (entry->thread == thread && thread != ANY_THREAD)
        return compensated_add(entry, element, term, cache->workers == 1);
    entry->thread = ANY_THREAD;
    entry->pending += term;
    return old;
}

// Adds a term to an element by the end of the job. `thread` tells the kernel's threads apart, and is
// ANY_THREAD if the term may be buffered in any case. Gives the old value, which lacks the terms that are
// buffered.
static float buffered_add(AccumulatorCache *cache, float *element, float term, int64_t thread) {
    float old = load_relaxed(element), size = __builtin_fabsf(term);
    if (size * SMALL_TERM_RATIO < __builtin_fabsf(old) && size > 0.0f)
        return add_small(cache, element, term, thread, old);
    return direct_add(element, term, cache->workers == 1);
}
