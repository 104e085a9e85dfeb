/* Finding a model's weights, in the caller's memory or in a file. runtime/native/distribution.py writes that file. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECKSUM_DIGITS 8
#define CHECKED_AT_ONCE (8 << 20) /* bytes, whose pages are then given back */

static void forget_pages(const void *data, int64_t bytes) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t start = ((uintptr_t)data + page - 1) & -page, end = ((uintptr_t)data + bytes) & -page;
    if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
}

void fz_forget_given(const fuser_weight *given) {
    if (given->place == FUSER_MAPPED) forget_pages(given->data, given->bytes);
}

void fz_forget_weight(fz_run *run, int weight) { fz_forget_given(&run->model->given[weight]); }

/* zlib's CRC-32, sixteen bytes at a time. Table k has the effect of a byte that k more bytes follow. */
static uint32_t checksum(const uint8_t *data, int64_t bytes) {
    uint32_t tables[16][256], crc = -1;
    for (uint32_t byte = 0; byte < 256; byte++)
        for (uint32_t bit = 1, effect = byte; bit <= 16 * 8; bit++) {
            effect = effect >> 1 ^ (effect & 1 ? 0xedb88320 : 0);
            if (bit % 8 == 0) tables[bit / 8 - 1][byte] = effect;
        }
    for (int64_t part; bytes; bytes -= part) {
        const uint8_t *start = data, *end = data + (part = fz_least(bytes, CHECKED_AT_ONCE));
        for (; end - data >= 16; data += 16) {
            uint32_t next = 0;
#pragma GCC unroll 16
            for (int k = 15; k >= 0; k--) next ^= tables[15 - k][data[k] ^ (k < 4 ? crc >> 8 * k & 255 : 0)];
            crc = next;
        }
        for (; data < end; data++) crc = crc >> 8 ^ tables[0][(crc ^ *data) & 255];
        forget_pages(start, part);
    }
    return ~crc;
}

static fuser_status map_file(fuser_model *model, const char *path, fuser_error *error) {
    struct stat status;
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const int is_open = file >= 0 && fstat(file, &status) == 0, is_a_file = is_open && S_ISREG(status.st_mode);
    void *pages = is_a_file && status.st_size ? mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    const int cause = errno;
    if (file >= 0) close(file);
    if (is_open && !(is_a_file && status.st_size))
        return fz_report(error, FUSER_USAGE_ERROR, "%s: %s", path, is_a_file ? "the file is empty" : "it is not a file");
    if (pages == MAP_FAILED && cause == ENOENT) return fz_report(error, FUSER_USAGE_ERROR, "%s: there is no such file", path);
    if (pages == MAP_FAILED)
        return fz_report(error, cause == ENOMEM ? FUSER_MEMORY_ERROR : FUSER_USAGE_ERROR, "%s: cannot read it: %s", path,
                         strerror(cause));
    model->file = pages, model->file_bytes = status.st_size;
#ifdef MADV_HUGEPAGE
    madvise(pages, status.st_size, MADV_HUGEPAGE);
#endif
    return FUSER_OK;
}

static fuser_status find_in_file(fuser_model *model, const char *path, fuser_error *error) {
    const fz_library *library = &fz_this_library;
    const fuser_status status = map_file(model, path, error);
    if (status) return status;
    const char *file = model->file;
    const int64_t size = model->file_bytes, opening = strlen(library->weights_opening);
    const int64_t checked_from = 8 + opening + CHECKSUM_DIGITS;
    if (size < checked_from || memcmp(file + 8, library->weights_opening, opening))
        return fz_report(error, FUSER_USAGE_ERROR, "%s: it is damaged, or is not the weights file of this library", path);
    int64_t header, data_bytes = 0;
    memcpy(&header, file, sizeof header);
    for (int i = 0; i < library->description.weight_count; i++)
        if (!library->weights[i].is_blank)
            data_bytes = fz_greatest(data_bytes, library->weights[i].offset + library->weights[i].bytes);
    if (header < checked_from - 8 || header != size - 8 - data_bytes)
        return fz_report(error, FUSER_USAGE_ERROR, "%s: the file is cut short or damaged", path);
    char found[CHECKSUM_DIGITS + 1];
    sprintf(found, "%08x", (unsigned)checksum((const uint8_t *)file + checked_from, size - checked_from));
    if (memcmp(found, file + 8 + opening, CHECKSUM_DIGITS))
        return fz_report(error, FUSER_USAGE_ERROR, "%s: the file is damaged or was altered: it does not match its checksum", path);
    for (int i = 0; i < library->description.weight_count; i++)
        if (!library->weights[i].is_blank)
            model->given[i] = (fuser_weight){file + 8 + header + library->weights[i].offset, library->weights[i].bytes, FUSER_MAPPED};
    return FUSER_OK;
}

static fuser_status check_weight(const fuser_weight *given, const fz_weight *wanted, fuser_error *error) {
    const int most_places = fz_this_library.description.device_type == FUSER_CPU ? FUSER_MAPPED : FUSER_ON_DEVICE;
    if (wanted->is_blank && !given->data && !given->bytes && !given->place) return FUSER_OK;
    if (given->bytes != wanted->bytes)
        return fz_report(error, FUSER_USAGE_ERROR, "the weight %s has %lld bytes; expected %lld", wanted->quoted,
                         (long long)given->bytes, (long long)wanted->bytes);
    if (given->bytes && (!given->data || (uintptr_t)given->data % wanted->itemsize))
        return fz_report(error, FUSER_USAGE_ERROR, "the weight %s is at %p; expected a multiple of %d that is not NULL",
                         wanted->quoted, given->data, wanted->itemsize);
    if (given->place < FUSER_IN_MEMORY || given->place > most_places)
        return fz_report(error, FUSER_USAGE_ERROR, "the weight %s is in the place %d, which the target %s cannot read",
                         wanted->quoted, given->place, fz_this_library.description.target);
    return FUSER_OK;
}

fuser_status fz_find_weights(fuser_model *model, const fuser_options *options, fuser_error *error) {
    const int count = fz_this_library.description.weight_count;
    if (options->weights_path ? options->weights != NULL : count && !options->weights)
        return fz_report(error, FUSER_USAGE_ERROR, "the options need one of 'weights_path' and 'weights'");
    fuser_status status = options->weights_path ? find_in_file(model, options->weights_path, error) : FUSER_OK;
    for (int i = 0; i < count && !status; i++) {
        if (options->weights) model->given[i] = options->weights[i];
        status = check_weight(&model->given[i], &fz_this_library.weights[i], error);
    }
    return status;
}
