/* Replaying launches as CUDA graphs.
 *
 * Launches are put in a list, until the call needs the stream for anything else. A list that comes again, with the very
 * same kernels, grids and arguments, becomes a graph. So a replay is always what the launches themselves would be. */
#include <string.h>

#define MOST_GRAPHS 16     /* for each run. The one that has been idle longest gives way. */
#define FEWEST_REPLAYED 4  /* launches. Fewer are made one by one. */
#define MOST_ARGUMENTS 514 /* A kernel takes 4 KB of them, and Triton's two. */

/* A launch in a list. Each argument has a word of its own, whose first bytes are its value. */
typedef struct {
    uint32_t kernel, count, grid_x, grid_y;
    uint64_t arguments[];
} listed_launch;

typedef struct {
    char *bytes;
    int64_t length, launches;
} launch_list;

typedef struct {
    launch_list pending;
    int64_t room, clock;
    struct { launch_list list; cu_handle graph; int64_t last_use; } seen[MOST_GRAPHS];
} replayer;

static int64_t bytes_of_launch(int64_t count) { return sizeof(listed_launch) + count * sizeof(uint64_t); }

/* `sizes` has a digit for each argument: its bytes. Returns whether there was memory. */
static int put_off(replayer *replays, int kernel, uint32_t grid_x, uint32_t grid_y, void **arguments, const char *sizes) {
    launch_list *list = &replays->pending;
    const int64_t count = strlen(sizes), length = list->length + bytes_of_launch(count);
    char *bytes = length > replays->room ? realloc(list->bytes, 2 * length) : list->bytes;
    if (!bytes) return 0;
    if (length > replays->room) list->bytes = bytes, replays->room = 2 * length;
    listed_launch *launch = memset(bytes + list->length, 0, bytes_of_launch(count));
    *launch = (listed_launch){kernel, count, grid_x, grid_y};
    for (int64_t i = 0; i < count; i++) memcpy(&launch->arguments[i], arguments[i], sizes[i] - '0');
    list->length = length, list->launches++;
    return 1;
}

/* Adds each launch to a graph, after the one before. With no graph, it makes them. */
static fuser_status walk(const fz_device *device, launch_list list, cu_handle graph, cu_handle stream, fuser_error *error) {
    const cu_driver *cu = &device->access.cu;
    cu_handle before = NULL, node;
    for (char *at = list.bytes; list.launches--; before = node) {
        listed_launch *launch = (listed_launch *)at;
        const fz_gpu_kernel *kernel = &fz_gpu_kernels[launch->kernel];
        void *arguments[MOST_ARGUMENTS + 1];
        for (uint32_t i = 0; i <= launch->count; i++) arguments[i] = i < launch->count ? &launch->arguments[i] : NULL;
        const cu_kernel_node how = {device->kernels[launch->kernel].function, {launch->grid_x, launch->grid_y, 1},
                                    {kernel->threads, 1, 1}, kernel->shared_bytes, arguments, NULL, NULL, NULL};
        node = NULL;
        const cu_result result =
            graph ? cu->cuGraphAddKernelNode(&node, graph, before ? &before : NULL, before != NULL, &how)
                  : cu->cuLaunchKernel(how.function, how.grid[0], how.grid[1], 1, kernel->threads, 1, 1, how.shared_bytes,
                                       stream, arguments, NULL);
        if (result) return report_for_kernel(cu, result, "launch", launch->kernel, error);
        at += bytes_of_launch(launch->count);
    }
    return FUSER_OK;
}

static fuser_status make_graph(const fz_device *device, launch_list list, cu_handle *made, fuser_error *error) {
    const cu_driver *cu = &device->access.cu;
    cu_handle graph, ready;
    fuser_status status = report_for_driver(cu, cu->cuGraphCreate(&graph, 0), "make a graph", error);
    if (status) return status;
    status = walk(device, list, graph, NULL, error)
                 ?: report_for_driver(cu, cu->cuGraphInstantiateWithFlags(&ready, graph, 0), "make a graph", error);
    cu->cuGraphDestroy(graph);
    if (!status) *made = ready;
    return status;
}

/* The driver keeps a graph that is still running until it has finished. */
static void forget(const fz_device *device, replayer *replays, int place, int is_entered) {
    if (is_entered && replays->seen[place].graph) device->access.cu.cuGraphExecDestroy(replays->seen[place].graph);
    free(replays->seen[place].list.bytes);
    memset(&replays->seen[place], 0, sizeof replays->seen[place]);
}

/* Puts the launches that were put off on the stream. */
static fuser_status catch_up(const fz_device *device, replayer *replays, cu_handle stream, fuser_error *error) {
    const launch_list list = replays->pending;
    replays->pending.length = replays->pending.launches = 0;
    if (list.launches < FEWEST_REPLAYED) return walk(device, list, NULL, stream, error);
    int idlest = 0;
    for (int i = 0; i < MOST_GRAPHS; i++) {
        __typeof__(*replays->seen) *seen = &replays->seen[i];
        if (seen->list.length == list.length && !memcmp(seen->list.bytes, list.bytes, list.length)) {
            const cu_driver *cu = &device->access.cu;
            seen->last_use = ++replays->clock;
            return (seen->graph ? FUSER_OK : make_graph(device, list, &seen->graph, error))
                       ?: report_for_driver(cu, cu->cuGraphLaunch(seen->graph, stream), "replay a graph", error);
        }
        if (seen->last_use < replays->seen[idlest].last_use) idlest = i;
    }
    forget(device, replays, idlest, 1);
    char *copy = malloc(list.length);
    if (copy) replays->seen[idlest].list = (launch_list){memcpy(copy, list.bytes, list.length), list.length, list.launches};
    replays->seen[idlest].last_use = ++replays->clock;
    return walk(device, list, NULL, stream, error);
}

static void free_replayer(const fz_device *device, replayer *replays, int is_entered) {
    for (int i = 0; i < MOST_GRAPHS; i++) forget(device, replays, i, is_entered);
    free(replays->pending.bytes);
}
