/* Copies between tensors that have different strides. */
#include <stdlib.h>
#include <string.h>

/* Whether `outer` only goes on where `inner` ends, on both sides. */
static int continues(const fz_copy_loop *outer, const fz_copy_loop *inner) {
    return (uint64_t)outer->to == (uint64_t)inner->to * inner->count && (uint64_t)outer->from == (uint64_t)inner->from * inner->count;
}

int fz_copy_loops(const fuser_tensor *to, const fuser_tensor *from, fz_copy_loop *loops) {
    const int64_t itemsize = fz_itemsize(to->dtype);
    int depth = 0, last = 0;
    loops[0] = (fz_copy_loop){1, itemsize, itemsize};
    for (int dim = 0; dim < to->ndim; dim++) {
        if (to->shape[dim] == 1 || fz_stride(to, dim) == 0) continue;
        const fz_copy_loop loop = {to->shape[dim], fz_stride(to, dim) * itemsize, fz_stride(from, dim) * itemsize};
        int place = depth++;
        for (; place && llabs(loops[place - 1].to) < llabs(loop.to); place--) loops[place] = loops[place - 1];
        loops[place] = loop;
    }
    for (int i = 1; i < depth; i++) {
        if (continues(&loops[last], &loops[i])) loops[i].count *= loops[last].count;
        else last++;
        loops[last] = loops[i];
    }
    return last + 1;
}

static void copy_nest(char *to, const char *from, const fz_copy_loop *loop, int depth, int64_t itemsize) {
    const int64_t count = loop->count, to_step = loop->to, from_step = loop->from;
#define EACH(statement) for (int64_t i = 0; i < count; i++) statement
#define ELEMENTS_OF(bytes) EACH(memcpy(to + i * to_step, from + i * from_step, bytes))
    if (depth > 1) EACH(copy_nest(to + i * to_step, from + i * from_step, loop + 1, depth - 1, itemsize));
    else if (to_step == itemsize && from_step == itemsize) memcpy(to, from, count * itemsize);
    else if (itemsize == 1) ELEMENTS_OF(1);
    else if (itemsize == 2) ELEMENTS_OF(2);
    else if (itemsize == 4) ELEMENTS_OF(4);
    else if (itemsize == 8) ELEMENTS_OF(8);
    else ELEMENTS_OF(itemsize);
}

void fz_copy_on_host(const fuser_tensor *to, const fuser_tensor *from) {
    fz_copy_loop loops[FZ_MOST_DIMENSIONS];
    const int depth = fz_copy_loops(to, from, loops);
    copy_nest(fz_data(to), fz_data(from), loops, depth, fz_itemsize(to->dtype));
}
