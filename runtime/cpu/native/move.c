// The job behind `move` of runtime/cpu/pool.py, which copies or clears memory.

#include "pool.h"

#define MOVE_CHUNK_BYTES 65536

int32_t pool_move(const void *arguments, WorkerContext *context, int64_t, int64_t) {
    MoveArguments move = *(const MoveArguments *)arguments;
    int64_t chunks = (uint64_t)(move.size + MOVE_CHUNK_BYTES - 1) / MOVE_CHUNK_BYTES;
    for (int64_t chunk; (chunk = take(context, chunks)) >= 0;) {
        int64_t begin = chunk * MOVE_CHUNK_BYTES;
        int64_t length = min(move.size - begin, MOVE_CHUNK_BYTES);
        if (move.source)
            memcpy(move.target + begin, move.source + begin, length);
        else
            memset(move.target + begin, 0, length);
    }
    return 0;
}
