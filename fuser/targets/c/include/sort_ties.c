/* `sort` and `topk` with eager's choice among equal values.
 *
 * That choice is whatever the C++ library's introsort, introselect and heap selection leave, and a router meets ties
 * all the time. So these are the same textbook algorithms, with the same pivots and the same order of moves. */

#define HEAP_RATIO 64 /* Eager keeps a heap if the row has at least so many elements for each that is wanted. */
#define SKIPPED 64    /* elements that are tested at once against the worst in the heap */

static inline void swap(item *a, item *b) {
    const item held = *a;
    *a = *b, *b = held;
}

/* Put `new` in a heap that has a hole. The hole sinks to a leaf, and then rises as far as `new` belongs. */
static void fill_hole(item *heap, int64_t size, int64_t hole, item new) {
    const int64_t top = hole;
    for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap[child + 1].by >= heap[child].by;
        heap[hole] = heap[child];
    }
    for (; hole > top && heap[(hole - 1) / 2].by < new.by; hole = (hole - 1) / 2) heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = new;
}

static void make_heap(item *heap, int64_t size) {
    for (int64_t parent = size / 2; parent--;) fill_hole(heap, size, parent, heap[parent]);
}

/* The heap's worst item and `other` change places. */
static void exchange_with_worst(item *heap, int64_t size, item *other) {
    const item new = *other;
    *other = heap[0];
    fill_hole(heap, size, 0, new);
}

static void sort_heap(item *heap, int64_t size) {
    while (--size > 0) exchange_with_worst(heap, size, heap + size);
}

static void insertion_sort(item *items, int64_t count) {
    for (int64_t next = 1, at; next < count; next++) {
        const item new = items[next];
        for (at = next; at > 0 && new.by < items[at - 1].by; at--) items[at] = items[at - 1];
        items[at] = new;
    }
}

/* Split around the median of three items. Returns where the second part starts. */
static int64_t partition(item *items, int64_t count) {
    item *const a = items + 1, *const b = items + count / 2, *const c = items + count - 1;
    swap(items, a->by < b->by ? (b->by < c->by ? b : a->by < c->by ? c : a) : a->by < c->by ? a : b->by < c->by ? c : b);
    for (int64_t low = 1, high = count - 1;; low++, high--) {
        while (items[low].by < items[0].by) low++;
        while (items[0].by < items[high].by) high--;
        if (low >= high) return low;
        swap(items + low, items + high);
    }
}

/* So many splits may be tried before a heap takes over. */
static int patience_for(int64_t count) { return 2 * (63 - __builtin_clzll(count | 1)); }

/* Put the item of this rank in its place, with none after it that should come before. */
static void select_rank(item *items, int64_t count, int64_t rank) {
    for (int patience = patience_for(count); count > 3; patience--) {
        if (!patience) {
            make_heap(items, rank + 1);
            for (item *other = items + rank + 1; other < items + count; other++)
                if (other->by < items[0].by) exchange_with_worst(items, rank + 1, other);
            swap(items, items + rank);
            return;
        }
        const int64_t cut = partition(items, count);
        if (cut <= rank) items += cut, count -= cut, rank -= cut;
        else count = cut;
    }
    insertion_sort(items, count);
}

static void quicksort(item *items, int64_t count, int patience) {
    for (int64_t cut; count > 16; count = cut) {
        if (!patience--) {
            make_heap(items, count);
            sort_heap(items, count);
            return;
        }
        cut = partition(items, count);
        quicksort(items + cut, count - cut, patience);
    }
    insertion_sort(items, count);
}

/* It reads the row once. Nearly every block has nothing better than the heap's worst, and is tested as vectors. */
static void top_by_heap(item *heap, const element *values, int64_t length, int64_t count, key turn) {
    for (int64_t i = 0; i < count; i++) heap[i] = (item){key_of(values[i], turn), i};
    make_heap(heap, count);
    for (int64_t start = count; start < length; start += SKIPPED) {
        const int64_t end = start + SKIPPED < length ? start + SKIPPED : length;
        key keys[SKIPPED], best = LAST_KEY;
#pragma omp simd reduction(min : best)
        for (int64_t i = 0; i < end - start; i++) {
            keys[i] = key_of(values[start + i], turn);
            best = keys[i] < best ? keys[i] : best;
        }
        for (int64_t i = start; best < heap[0].by && i < end; i++)
            if (keys[i - start] < heap[0].by) fill_hole(heap, count, 0, (item){keys[i - start], i});
    }
    sort_heap(heap, count);
}

static void as_eager(item *items, const element *values, int64_t length, int64_t count, key turn, int kind) {
    if (kind != FZ_UNSTABLE && count * HEAP_RATIO <= length) {
        top_by_heap(items, values, length, count, turn);
        return;
    }
    for (int64_t i = 0; i < length; i++) items[i] = (item){key_of(values[i], turn), i};
    if (kind == FZ_UNSTABLE) quicksort(items, length, patience_for(length));
    else select_rank(items, length, count - 1);
    if (kind == FZ_TOP) quicksort(items, count - 1, patience_for(count - 1));
}
