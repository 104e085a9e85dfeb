/* fz_sort puts the first `count` of a row's `length` values in order, in place, and says where each came from.
 *
 * NaN is the greatest value, and the two zeros are equal. `work` has room for 4 * length numbers. The kind FZ_STABLE
 * keeps equal values in their order. The others give them in the order that eager's `sort` and `topk` do. */
#include <stdint.h>

enum { FZ_STABLE, FZ_UNSTABLE, FZ_TOP, FZ_UNORDERED_TOP };

#define FZ_DECLARE_SORT(name, element) \
    __attribute__((visibility("hidden"))) void fz_sort_##name( \
        element *values, int64_t *places, int64_t *work, int64_t length, int64_t count, int descending, int kind) \
        FZ_LINKED(fz_sort_##name);

FZ_DECLARE_SORT(f32, float)
FZ_DECLARE_SORT(f64, double)
FZ_DECLARE_SORT(i32, int32_t)
FZ_DECLARE_SORT(i64, int64_t)
