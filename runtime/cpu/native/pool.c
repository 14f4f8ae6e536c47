// Hands a job to the pool's threads.
//
// One job runs at a time. Its caller publishes it by storing the job word, works on it as worker 0, closes it
// to latecomers, and waits for the workers that joined. A thread that is slow to wake misses the job and
// delays nobody.
//
//   job word = (number of the job << 32) | how many more workers may join
//
// A thread reads the job only after it has joined, and the caller cannot move on until that thread has
// finished, so the job's fields need no other protection.
//
// A thread starts on the same share of each job, and every other job runs backward. So each core starts a
// launch on the memory that it touched last, which is still in its cache.

#include "pool.h"

#define NEXT_JOB ((uint64_t)1 << 32)
// How often an idle thread yields before it sleeps: about as long as Python takes to reach the next launch.
#define IDLE_SPINS 512

static struct {
    alignas(CACHE_LINE_PAIR) uint64_t job_word;

    alignas(CACHE_LINE_PAIR) int64_t finished; // How many of the pool's threads have finished the job.
    int32_t failed;                            // The OR of their results.

    alignas(CACHE_LINE_PAIR) int32_t busy; // A lock, which a caller holds for the whole of its job.

    alignas(CACHE_LINE_PAIR) Cursor cursors[MAX_WORKERS];

    Job job;
    int64_t threads;  // How many have been started. Under `busy`.
    int64_t sleepers; // How many of them wait for `wakeup`, or are about to.

    alignas(CACHE_LINE_PAIR) pthread_mutex_t mutex;
    alignas(CACHE_LINE_PAIR) pthread_cond_t wakeup;
} pool;

static uint64_t job_number(uint64_t word) { return word / NEXT_JOB; }
static int64_t vacancies(uint64_t word) { return word % NEXT_JOB; }
static int64_t runs_backward(uint64_t word) { return word & NEXT_JOB; }

// Starts afresh, with no threads.
static void reset_pool(void) {
    pool.job_word = 0;
    pool.busy = 0;
    pool.threads = 0;
    pool.sleepers = 0;
    pthread_mutex_init(&pool.mutex, NULL);
    pthread_cond_init(&pool.wakeup, NULL);
}

// Sleeps, unless the job word is no longer `word`.
//
// No wakeup is lost: this counts itself in `sleepers` and then loads the job word, while a caller stores the
// job word and then loads `sleepers`. All four are sequentially consistent, so at least one side sees the
// other.
static void sleep_unless_changed(uint64_t word) {
    pthread_mutex_lock(&pool.mutex);
    __atomic_fetch_add(&pool.sleepers, 1, SEQ_CST);
    if (__atomic_load_n(&pool.job_word, SEQ_CST) == word)
        pthread_cond_wait(&pool.wakeup, &pool.mutex);
    __atomic_fetch_sub(&pool.sleepers, 1, SEQ_CST);
    pthread_mutex_unlock(&pool.mutex);
}

// Wakes up to `wanted` sleepers, which is at least 1.
static void wake(int64_t wanted) {
    int64_t sleepers = __atomic_load_n(&pool.sleepers, SEQ_CST);
    if (sleepers == 0)
        return;
    // Once we have held the mutex, each of those sleepers is either waiting or has seen the job.
    pthread_mutex_lock(&pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
    if (wanted >= sleepers)
        pthread_cond_broadcast(&pool.wakeup);
    else
        for (int64_t n = 0; n < wanted; n++)
            pthread_cond_signal(&pool.wakeup);
}

// Waits for a job other than number `last_job` to have a vacancy, and takes that. Gives the job word from
// before.
static uint64_t join_next_job(uint64_t last_job) {
    int64_t spins = 0;
    for (;;) {
        uint64_t word = __atomic_load_n(&pool.job_word, RELAXED);
        if (vacancies(word) != 0 && job_number(word) != last_job) {
            uint64_t expected = word;
            if (__atomic_compare_exchange_n(&pool.job_word, &expected, word - 1, false, ACQUIRE, RELAXED))
                return word;
        } else if (spins < IDLE_SPINS) {
            sched_yield(); // A plain spin on the caller's core would hold up the caller.
            spins++;
        } else {
            sleep_unless_changed(word);
            spins = 0;
        }
    }
}

// The life of one of the pool's threads. They are numbered from 1, in the order of their starting.
static void *serve(void *argument) {
    int64_t thread = (int64_t)argument;
    uint64_t last_job = -1;
    for (;;) {
        uint64_t word = join_next_job(last_job);
        int64_t worker = pool.job.workers - vacancies(word);
        int64_t first_share = thread < pool.job.workers ? thread : worker;
        int32_t status = work(&pool.job, pool.cursors, runs_backward(word), first_share, worker);
        __atomic_fetch_or(&pool.failed, status, RELAXED);
        __atomic_fetch_add(&pool.finished, 1, RELEASE);
        last_job = job_number(word);
    }
}

// Starts threads until there are `wanted`. If the system refuses one, the job runs on fewer.
static void grow(int64_t wanted) {
    while (pool.threads < wanted && spawn(serve, (void *)(pool.threads + 1)))
        pool.threads++;
}

// `run_job` for a caller that holds `busy`, which this releases.
static int64_t run_together(const Job *job) {
    int64_t wanted = job->workers - 1;
    for (int64_t share = 0; share <= wanted; share++)
        pool.cursors[share].taken = 0;
    pool.job = *job;
    pool.finished = 0;
    pool.failed = 0;

    uint64_t closed = __atomic_load_n(&pool.job_word, RELAXED) + NEXT_JOB;
    uint64_t open = closed | wanted;
    __atomic_store_n(&pool.job_word, open, SEQ_CST);
    wake(wanted);
    grow(wanted);

    int32_t status = work(job, pool.cursors, runs_backward(open), 0, 0);

    int64_t joined = open - __atomic_exchange_n(&pool.job_word, closed, SEQ_CST);
    await_count(&pool.finished, joined, job->interrupt);
    status |= __atomic_load_n(&pool.failed, RELAXED);
    __atomic_store_n(&pool.busy, 0, RELEASE);
    return status == 0 ? joined + 1 : -(joined + 1);
}

// `run_job` without the pool.
static int64_t run_alone(const Job *job) {
    Job alone = *job;
    alone.workers = 1;
    Cursor cursor;
    cursor.taken = 0;
    return work(&alone, &cursor, 0, 0, 0) == 0 ? 1 : -1;
}

// Runs a job to its end, without the GIL. Gives the number of workers that took part, negated if any failed.
// While another caller has the pool, this one works alone.
static int64_t run_job(const Job *job) {
    if (job->workers > 1 && __atomic_exchange_n(&pool.busy, 1, ACQUIRE) == 0)
        return run_together(job);
    return run_alone(job);
}
