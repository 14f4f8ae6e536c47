// The atomics of binned summation. protocol/cuda_abi.py describes the bins, and bins.py makes the digits.
//
// `make native` compiles this to bins.ll.

typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;

#define GLOBAL __attribute__((address_space(1)))
#define RELAXED __ATOMIC_RELAXED

// These five are as in protocol/cuda_abi.py.
#define BINS 4
#define TAG_SHIFT 57
#define BIAS (1ULL << 56)
#define PLUS_INFINITY 127ULL
#define MINUS_INFINITY 126ULL

#define FIBONACCI_MULTIPLIER 0x9e3779b97f4a7c15 // 2^64 over the golden ratio.

typedef struct {
    uint64_t bins[BINS];
    uint64_t element; // Its address, or 0 if the entry is empty.
} Entry;

// Adds a digit to the bin with this tag, unless a higher bin has taken its word. Gives the word as it was.
static uint64_t add_digit(GLOBAL uint64_t *bins, uint64_t tag, int64_t digit) {
    GLOBAL uint64_t *word = &bins[tag % BINS];
    uint64_t seen = *(volatile GLOBAL uint64_t *)word;
    while (seen >> TAG_SHIFT < tag)
        if (__atomic_compare_exchange_n(word, &seen, (tag << TAG_SHIFT) + BIAS + digit, false, RELAXED, RELAXED))
            return BIAS;
    if (seen >> TAG_SHIFT > tag)
        return BIAS;
    // A higher bin may take the word just before the addition, which must then be undone. The same may happen
    // to the undoing. Tags only rise, so this ends. A loop of compare-and-swap would crawl under contention.
    while ((seen = __atomic_fetch_add(word, digit, RELAXED)) >> TAG_SHIFT != tag) {
        tag = seen >> TAG_SHIFT;
        digit = -digit;
    }
    return seen;
}

// Adds a term's digits, from the leading one, whose bin has the tag `top`.
//
// The leading digit claims its bin even if it is zero, as when a warp's terms have cancelled. Otherwise the
// highest tag would depend on which threads happened to be summed together.
[[gnu::noinline]]
void kerngrad_add_digits(uint64_t address, uint32_t top, int32_t d0, int32_t d1, int32_t d2, int32_t d3) {
    GLOBAL uint64_t *bins = (GLOBAL uint64_t *)address;
    bool overflows = false;
    for (uint32_t n = 0; n < BINS; n++, d0 = d1, d1 = d2, d2 = d3)
        if (!n || d0) // A bin that is half way to either end of its range has had 2^33 terms.
            overflows |= (add_digit(bins, top - n, d0) + BIAS / 2) % (2 * BIAS) < BIAS;
    if (overflows) { // The sum becomes NaN.
        __atomic_fetch_max(&bins[PLUS_INFINITY % BINS], (PLUS_INFINITY << TAG_SHIFT) + BIAS, RELAXED);
        __atomic_fetch_max(&bins[MINUS_INFINITY % BINS], (MINUS_INFINITY << TAG_SHIFT) + BIAS, RELAXED);
    }
}

// The address of an element's bins in a hash table, which has room for all the elements of the launch. The
// low six bits of `table` are the log2 of its number of entries, and the rest is its address.
[[gnu::noinline]]
uint64_t kerngrad_find_bins(uint64_t table, uint64_t element) {
    uint64_t log2_capacity = table & 63, shift = 64 - log2_capacity;
    GLOBAL Entry *entries = (GLOBAL Entry *)(table - log2_capacity);
    for (uint64_t probe = element * FIBONACCI_MULTIPLIER >> shift;; probe++) {
        GLOBAL Entry *entry = &entries[probe & ~(uint64_t)0 >> shift];
        uint64_t holder = 0;
        if (__atomic_compare_exchange_n(&entry->element, &holder, element, false, RELAXED, RELAXED) ||
            holder == element)
            return (uint64_t)entry;
    }
}
