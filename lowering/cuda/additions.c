// What a GPU's atomic addition of f32 lacks. additions.py tells when each function is called.
//
// `make native` compiles this to additions.ll. It gives every atomic the scope of the device, which C cannot
// say.

typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;

#define GLOBAL __attribute__((address_space(1)))
#define RELAXED __ATOMIC_RELAXED

#define TINY 0x1p-100f // _TINY of additions.py.
#define IN_ORDER 64     // As in protocol/cuda_abi.py.
#define MAX_PROBES 32
#define FIBONACCI_MULTIPLIER 0x9e3779b97f4a7c15 // 2^64 over the golden ratio.

// The compensation table has an entry for each element and binade. With the binade in the key, a compensation
// term is never added to a much smaller value that has been stored in the element since.
typedef struct {
    uint64_t key; // 0 if the entry is empty.
    double compensation;
} Entry;
static_assert(sizeof(Entry) == 16); // COMPENSATION_ENTRY_BYTES of protocol/cuda_abi.py.

static uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

// What rounding takes off old + term, or NaN if that sum is not finite.
static double rounding_error(float old, float term) {
    float sum = old + term;
    return (term - (sum - old)) + (sum - sum);
}

// Finds or claims the key's entry, by Fibonacci hashing and linear probing. Gives null if the table is too
// full. The low six bits of `table` are the log2 of its number of entries, and the rest is its address.
//
// A run of probes is as long as the addresses make it. So for a launch that is IN_ORDER, too full means half.
static GLOBAL Entry *find_entry(uint64_t table, uint64_t key) {
    uint64_t log2_capacity = table & 63, shift = 64 - log2_capacity;
    GLOBAL Entry *entries = (GLOBAL Entry *)(table & -(uint64_t)(2 * IN_ORDER));
    uint64_t mask = ~(uint64_t)0 >> shift, first = key * FIBONACCI_MULTIPLIER >> shift;
    if (table & IN_ORDER) {
        GLOBAL uint64_t *used = &entries[mask + 1].key;
        while (entries[first].key && entries[first].key != key)
            first = (first + 1) & mask;
        if (!entries[first].key) {
            if (*used > mask / 2)
                return nullptr;
            ++*used;
        }
    }
    for (uint64_t probe = 0; probe < MAX_PROBES; probe++) {
        GLOBAL Entry *entry = &entries[(first + probe) & mask];
        uint64_t holder = 0;
        if (__atomic_compare_exchange_n(&entry->key, &holder, key, false, RELAXED, RELAXED) || holder == key)
            return entry;
    }
    return nullptr;
}

// Adds without flushing subnormals to zero, and gives the old value.
[[gnu::noinline]]
float kerngrad_add_tiny(uint64_t address, float term) {
    GLOBAL uint32_t *element = (GLOBAL uint32_t *)address;
    uint32_t expected = *(volatile GLOBAL uint32_t *)element;
    for (;;) {
        float old = __builtin_bit_cast(float, expected);
        if (__atomic_compare_exchange_n(element, &expected, to_bits(old + term), false, RELAXED, RELAXED))
            return old;
    }
}

// Follows the addition of `term` to an element that held `old`. It keeps the rounding error in the table, and
// once the errors there have grown to the element's last place, it adds them to the element.
[[gnu::noinline]]
void kerngrad_compensate(uint64_t table, uint64_t address, float old, float term) {
    float sum = old + term;
    double error = rounding_error(old, term);
    if (!__builtin_islessgreater(error, 0.0)) // Zero or NaN.
        return;

    uint64_t binade = to_bits(sum) >> 23; // With the sign.
    GLOBAL Entry *entry = find_entry(table, address ^ (binade << 55));
    if (!entry)
        return;
    double compensation = __atomic_fetch_add(&entry->compensation, error, RELAXED) + error;
    if (!(__builtin_fabs(compensation) * 0x1p23 >= __builtin_fabs(sum)))
        return;

    // Another thread may get here too, so each adds only what it takes out of the entry.
    uint64_t taken = __atomic_exchange_n((GLOBAL uint64_t *)&entry->compensation, 0, RELAXED);
    float correction = (float)__builtin_bit_cast(double, taken);
    float before = __builtin_fabsf(correction) < TINY
                       ? kerngrad_add_tiny(address, correction)
                       : __atomic_fetch_add((GLOBAL float *)address, correction, RELAXED);
    double rest = rounding_error(before, correction);
    __atomic_fetch_add(&entry->compensation, __builtin_isnan(rest) ? 0.0 : rest, RELAXED);
}
