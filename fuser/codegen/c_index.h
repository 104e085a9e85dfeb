/* Index arithmetic. */

static const int64_t fz_nothing; /* what a masked lane reads, if its tensor has no elements */

static inline int64_t fz_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t fz_clamp(int64_t a, int64_t most) { return a < 0 ? 0 : fz_min(a, most); }

/* By a size, whose multiplier and shift the host has computed. */
static inline int64_t fz_divide(uint64_t n, uint64_t multiplier, int64_t shift) {
    return ((uint64_t)((unsigned __int128)n * multiplier >> 64) + n) >> shift;
}
