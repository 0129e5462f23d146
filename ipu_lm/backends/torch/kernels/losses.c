// The cross-entropy of rows of logits, with no float32 copy of them.
#include "common.h"

enum { PIECE = 1024 };  // logits

typedef struct {
    const Tensor *logits, *classes, *losses, *for_logits;
} CrossEntropy;

static void cross_entropy_task(const void *given, int64_t row, int64_t thread) {
    const CrossEntropy *job = given;
    const Tensor *logits = job->logits;
    int64_t width = logits->sizes[1], start = row * width;
    int64_t label = ((int64_t *)job->classes->data)[row];
    float *loss = address(job->losses, row), largest = -INFINITY, sum = 0;
    _Alignas(64) float x[PIECE];
    for (int64_t first = 0; first < width; first += PIECE) {
        int count = smaller(PIECE, width - first);
        read_floats(x, logits, start + first, count);
        #pragma omp simd reduction(max : largest)
        for (int i = 0; i < count; i++) largest = x[i] > largest ? x[i] : largest;
    }
    for (int64_t first = 0; first < width; first += PIECE) {
        int count = smaller(PIECE, width - first);
        float part = 0;
        read_floats(x, logits, start + first, count);
        #pragma omp simd reduction(+ : part)
        for (int i = 0; i < count; i++) part += exp_negative(x[i] - largest);
        sum += part;
    }
    if (!job->for_logits) {
        read_floats(x, logits, start + label, 1);
        *loss = logf(sum) - (x[0] - largest);
        return;
    }
    float gradient = *loss, share = gradient / sum;
    for (int64_t first = 0; first < width; first += PIECE) {
        int count = smaller(PIECE, width - first);
        read_floats(x, logits, start + first, count);
        #pragma omp simd
        for (int i = 0; i < count; i++) x[i] = exp_negative(x[i] - largest) * share;
        if (first <= label && label < first + count) x[label - first] -= gradient;
        write_floats(job->for_logits, start + first, x, count);
    }
}

// Fill float32 `losses` for contiguous [rows, width] logits and int64 classes below the width. If
// `for_logits` isn't null, `losses` is their gradient.
void cross_entropy(const Tensor *logits, const Tensor *classes, const Tensor *losses,
                   const Tensor *for_logits, int64_t threads) {
    CrossEntropy job = {logits, classes, losses, for_logits};
    run_tasks(cross_entropy_task, &job, logits->sizes[0], threads);
}
