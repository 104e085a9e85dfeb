/* Arithmetic on indices. */

static const int64_t fz_nothing; /* what a masked lane reads, if its tensor has no elements */

static inline int64_t fz_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t fz_max(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t fz_unseen_zero(void) {
    int64_t zero = 0;
    __asm__("" : "+r"(zero));
    return zero;
}

/* The length of the first part, if `count` is cut into the fewest parts of at most `most`, all about equal. */
static inline int64_t fz_even_part(int64_t count, int64_t most) {
    const int64_t parts = (count + most - 1) / most;
    return (count + parts - 1) / parts;
}

/* The start of a 64-byte line, counted from the first that lies wholly in `memory`. */
static inline void *fz_cache_line(char *memory, int64_t line) { return memory + (-(uintptr_t)memory & 63) + 64 * line; }

/* By a size, whose multiplier and shift the host has computed. */
static inline int64_t fz_divide(uint64_t n, uint64_t multiplier, int64_t shift) {
    return ((uint64_t)((unsigned __int128)n * multiplier >> 64) + n) >> shift;
}

/* Philox2x32-10, by Salmon, Moraes, Dror and Shaw. The seed's upper half joins the counter's. */
static inline __attribute__((always_inline)) int64_t fz_philox(uint64_t seed, uint64_t counter) {
    uint32_t key = seed, low = counter, high = (counter >> 32) + (seed >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, key += 0x9e3779b9) {
        const uint32_t upper = (uint64_t)low * 0xd256d193 >> 32, lower = low * 0xd256d193;
        low = upper ^ key ^ high, high = lower;
    }
    return (uint64_t)high << 32 | low;
}
