/* Classify an image with ResNet-50, with no Python and no PyTorch.
 *
 *     python examples/export_resnet.py
 *     fuserc library resnet50.fuser -o resnet50
 *     cc examples/classify.c -I resnet50 -L resnet50 -lmodel -Wl,-rpath,'$ORIGIN' -o resnet50/classify
 *     resnet50/classify resnet50/model.weights labels.txt cat.ppm
 *
 * The image is a binary PPM file of any size. ImageMagick makes one with `convert cat.jpg -depth 8 cat.ppm`. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fuser.h"

enum { SIDE = 224, SHOWN = 5, LARGEST_SIDE = 30000 };

typedef struct {
    int width, height, white;
    unsigned char *pixels; /* red, green and blue, row by row */
} image;

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "classify: %s: %s\n", subject, problem);
    exit(1);
}

static FILE *opened(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot open it");
    return file;
}

/* The next number in a PPM file's header, and the one space after it. It is 0 unless it is from 1 to `most`. */
static int header_number(FILE *file, int most) {
    int c = getc(file), number = 0;
    for (int in_comment = 0; c != EOF && (in_comment || c == '#' || isspace(c)); c = getc(file))
        in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
    for (; isdigit(c) && number <= most; c = getc(file)) number = number * 10 + (c - '0');
    return isspace(c) && number <= most ? number : 0;
}

static image read_image(const char *path) {
    FILE *file = opened(path);
    if (getc(file) != 'P' || getc(file) != '6') fail(path, "it is not a binary PPM file");
    image read;
    read.width = header_number(file, LARGEST_SIDE);
    read.height = header_number(file, LARGEST_SIDE);
    read.white = header_number(file, 255);
    if (!read.width || !read.height || !read.white) fail(path, "expected a width, a height and at most 8 bits a colour");
    size_t bytes = (size_t)read.width * read.height * 3;
    if (!(read.pixels = malloc(bytes))) fail(path, "out of memory");
    if (fread(read.pixels, 1, bytes, file) != bytes) fail(path, "it is cut short");
    fclose(file);
    return read;
}

/* The network was trained to see a square in the middle, of 7/8 of the shorter side. Each of its pixels is the mean of
   those that it covers. */
static void crop(const image *from, unsigned char to[SIDE][SIDE][3]) {
    int side = ((from->width < from->height ? from->width : from->height) * 7 + 7) / 8;
    int left = (from->width - side) / 2, top = (from->height - side) / 2, reach = side > SIDE ? side / SIDE : 1;
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++)
            for (int colour = 0; colour < 3; colour++) {
                size_t y = top + row * side / SIDE, x = left + column * side / SIDE;
                long sum = 0;
                for (int i = 0; i < reach * reach; i++)
                    sum += from->pixels[((y + i / reach) * from->width + x + i % reach) * 3 + colour];
                to[row][column][colour] = (unsigned char)(sum * 255 / ((long)reach * reach * from->white));
            }
}

static void print_class(const char *labels, int64_t number, float probability) {
    FILE *file = opened(labels);
    char line[1024];
    for (int64_t i = 0; i <= number; i++)
        if (!fgets(line, sizeof line, file)) fail(labels, "it has fewer lines than the model has classes");
    fclose(file);
    printf("%.4f  %.*s\n", probability, (int)strcspn(line, "\r\n"), line);
}

int main(int count, char **words) {
    if (count != 4) fail("usage", "classify WEIGHTS LABELS IMAGE.ppm");
    static unsigned char pixels[SIDE][SIDE][3];
    image photo = read_image(words[3]);
    crop(&photo, pixels);
    free(photo.pixels);

    fuser_options options = {.version = FUSER_VERSION, .weights_path = words[1]};
    fuser_model *model;
    fuser_instance *instance;
    fuser_error error;
    if (fuser_open(&options, &model, &error)) fail("fuser_open", error.message);
    if (fuser_new_instance(model, NULL, &instance, &error)) fail("fuser_new_instance", error.message);

    int64_t shape[] = {SIDE, SIDE, 3};
    fuser_tensor input = {.data = pixels, .device = {FUSER_CPU, 0}, .ndim = 3, .dtype = {FUSER_UINT, 8, 1}, .shape = shape};
    fuser_result *result;
    fuser_call call = {.operands = &input, .operand_count = 1, .results = &result, .result_count = 1};
    if (fuser_run(instance, &call, &error)) fail("fuser_run", error.message);

    float *probabilities = (float *)((char *)result->tensor.data + result->tensor.byte_offset);
    int64_t classes = result->tensor.shape[0], step = result->tensor.strides[0];
    for (int shown = 0; shown < SHOWN && shown < classes; shown++) {
        int64_t best = 0;
        for (int64_t i = 1; i < classes; i++)
            if (probabilities[i * step] > probabilities[best * step]) best = i;
        print_class(words[2], best, probabilities[best * step]);
        probabilities[best * step] = -1;
    }

    result->release(result);
    fuser_free_instance(instance);
    fuser_close(model);
    return 0;
}
