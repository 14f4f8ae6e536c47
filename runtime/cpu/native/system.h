// What the native code uses of libc and pthreads.
//
// One IR serves Linux and macOS on x86-64 and AArch64, so no system header is included. Each declaration
// here holds on all four, and each opaque type is at least as large as any of theirs.
#pragma once

typedef __INT32_TYPE__ int32_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;

#define NULL nullptr
#define offsetof __builtin_offsetof

// Memory orderings, for the compiler's __atomic built-ins. Stores, loads and updates that are shared between
// threads each name theirs. A plain access is ordered by one of those, or by the GIL.
#define RELAXED __ATOMIC_RELAXED
#define ACQUIRE __ATOMIC_ACQUIRE
#define RELEASE __ATOMIC_RELEASE
#define SEQ_CST __ATOMIC_SEQ_CST

// The alignment that prevents false sharing. Cores fetch cache lines in pairs.
#define CACHE_LINE_PAIR 128

// For a function that is seldom called, or called from several places. Each copy would lengthen a first
// launch, which has to compile the pool.
#define NOINLINE [[gnu::noinline]]

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

void *malloc(size_t size);
void *calloc(size_t count, size_t size);
void *realloc(void *memory, size_t size);
void free(void *memory);
void *memcpy(void *target, const void *source, size_t size);
void *memset(void *target, int byte, size_t size);

struct timespec {
    int64_t tv_sec, tv_nsec;
};
#define CLOCK_REALTIME 0 // The only clock that has the same number everywhere.
int clock_gettime(int clock, struct timespec *time);
int sched_yield(void);
int usleep(uint32_t microseconds);

typedef uint64_t pthread_t; // Never 0.
// Linux fills only the low half, so a key must start as zero.
typedef uint64_t pthread_key_t;
typedef struct { alignas(16) char opaque[128]; } pthread_attr_t;
typedef struct { alignas(16) char opaque[128]; } pthread_mutex_t;
typedef struct { alignas(16) char opaque[128]; } pthread_cond_t;

int pthread_attr_init(pthread_attr_t *attributes);
int pthread_attr_setstacksize(pthread_attr_t *attributes, size_t size);
int pthread_attr_destroy(pthread_attr_t *attributes);
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *),
                   void *argument);
int pthread_join(pthread_t thread, void **result);
pthread_t pthread_self(void);

int pthread_key_create(pthread_key_t *key, void (*destructor)(void *));
void *pthread_getspecific(pthread_key_t key);
int pthread_setspecific(pthread_key_t key, const void *value);

int pthread_mutex_init(pthread_mutex_t *mutex, const void *attributes);
int pthread_mutex_lock(pthread_mutex_t *mutex);
int pthread_mutex_unlock(pthread_mutex_t *mutex);

int pthread_cond_init(pthread_cond_t *condition, const void *attributes);
int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
int pthread_cond_signal(pthread_cond_t *condition);
int pthread_cond_broadcast(pthread_cond_t *condition);
