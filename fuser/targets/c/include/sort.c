/* fz_sort. A short row is ranked with vectors, a long one is sorted by digits, and a few of many are picked in turn. */

#define MOST_RANKED 96 /* elements. Ranking compares each with every other, and a pass over digits has 256 counters. */
#define MOST_PICKED 8  /* with a pass over the row for each */
#define LONGEST_PICKED_FROM 1024
#define LEAST_SHARE 4 /* A smaller part of a row than one in so many is quicker to select than to sort with the rest. */
#define SAMPLED 32    /* elements. Ties among them save a sort by digits that would have to be done again. */

/* An item's rank is the number of those that come before it. Returns whether the first `count` equal no others. */
static int rank_each(item *items, const key *keys, int length, int64_t count) {
    key before[MOST_RANKED], equal[MOST_RANKED];
    const int padded = (length + 15) & -16;
    for (int first = 0; first < padded; first += 16) {
        key earlier[16] = {0}, same[16] = {0};
        for (int other = 0; other < length; other++) {
#pragma omp simd
            for (int i = 0; i < 16; i++) {
                earlier[i] += (keys[other] < keys[first + i]) | ((keys[other] == keys[first + i]) & (other < first + i));
                same[i] += keys[other] == keys[first + i];
            }
        }
        for (int i = 0; i < 16; i++) before[first + i] = earlier[i], equal[first + i] = same[i];
    }
    int has_ties = 0;
    for (int i = 0; i < length; i++) {
        items[before[i]].place = i;
        has_ties |= ((int64_t)before[i] < count) & (equal[i] > 1);
    }
    return !has_ties;
}

/* Returns whether the first `count` equal no others. If they do, it gives up. */
static int pick_in_turn(item *items, key *keys, int length, int64_t count) {
    for (int64_t rank = 0; rank < count; rank++) {
        key best = LAST_KEY, place = 0, equal = 0;
#pragma omp simd reduction(min : best)
        for (int i = 0; i < length; i++) best = keys[i] < best ? keys[i] : best;
#pragma omp simd reduction(+ : place, equal)
        for (int i = 0; i < length; i++) {
            const key is_best = -(key)(keys[i] == best);
            place += i & is_best, equal -= is_best, keys[i] |= is_best;
        }
        if (equal > 1) return 0;
        items[rank].place = place;
    }
    return 1;
}

/* Byte by byte from the lowest, but for those in which all keys agree. Returns whichever array ends up sorted. */
static item *sort_by_digits(item *items, item *spare, const element *values, int64_t length, key turn) {
    key differences = 0;
    for (int64_t i = 0; i < length; i++) {
        items[i] = (item){key_of(values[i], turn), i};
        differences |= items[i].by ^ items[0].by;
    }
    for (unsigned shift = 0; shift < 8 * sizeof(key); shift += 8) {
        if (!(differences >> shift & 255)) continue;
        int64_t next[256] = {0}, total = 0;
        for (int64_t i = 0; i < length; i++) next[items[i].by >> shift & 255]++;
        for (int digit = 0; digit < 256; digit++) total += next[digit], next[digit] = total - next[digit];
        for (int64_t i = 0; i < length; i++) spare[next[items[i].by >> shift & 255]++] = items[i];
        item *const sorted = spare;
        spare = items, items = sorted;
    }
    return items;
}

static int are_distinct(const item *sorted, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        if (sorted[i].by == sorted[i - 1].by) return 0;
    return 1;
}

/* The quick ways, which keep equal values in their order. They return null if another kind of sort meets any. */
static item *in_stable_order(item *items, const element *values, int64_t length, int64_t count, key turn, int kind) {
    const int picks = kind == FZ_TOP && count <= MOST_PICKED && 16 < length && length <= LONGEST_PICKED_FROM;
    if (picks || length <= MOST_RANKED) {
        key keys[LONGEST_PICKED_FROM] __attribute__((aligned(64)));
        const int padded = (length + 15) & -16;
        for (int i = 0; i < 16; i++) keys[padded - 16 + i] = LAST_KEY;
#pragma omp simd
        for (int i = 0; i < length; i++) keys[i] = key_of(values[i], turn);
        const int is_unique = picks ? pick_in_turn(items, keys, padded, count) : rank_each(items, keys, length, count);
        return is_unique || kind == FZ_STABLE ? items : 0;
    }
    if (kind == FZ_TOP && count * LEAST_SHARE < length) return 0;
    if (kind != FZ_STABLE && !in_stable_order(items, values, SAMPLED, SAMPLED, turn, FZ_UNSTABLE)) return 0;
    item *const sorted = sort_by_digits(items, items + length, values, length, turn);
    return kind == FZ_STABLE || are_distinct(sorted, count < length ? count + 1 : count) ? sorted : 0;
}

void SORT(element *values, int64_t *places, int64_t *work, int64_t length, int64_t count, int descending, int kind) {
    if (count <= 0 || count > length) return;
    const key turn = descending ? LAST_KEY : 0;
    item *items = kind == FZ_UNORDERED_TOP ? 0 : in_stable_order((item *)work, values, length, count, turn, kind);
    if (!items) as_eager(items = (item *)work, values, length, count, turn, kind);
    for (int64_t i = 0; i < count; i++) {
        places[i] = items[i].place;
        __builtin_memcpy(&items[i].by, values + places[i], sizeof(key));
    }
    for (int64_t i = 0; i < count; i++) __builtin_memcpy(values + i, &items[i].by, sizeof(key));
}
