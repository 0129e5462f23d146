// The matrix product, for CPUs on which torch's is slow.
//
// The left operand is packed whole. A task then packs a block of the right one, which stays in its
// core's cache while the left one streams past. Sums are float32, in an order that is always the
// same.
#include "vectors.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#define HAS_PAIRS true
#else
#define HAS_PAIRS false
#endif

// A tile's sums take nearly all of the vector registers. Each vector of the packed left operand
// holds PANEL_ROWS of its rows. A block takes about half of the level 2 cache.
#if defined(__AVX512F__)
enum { TILE_ROWS = 8, TILE_VECTORS = 3, PANEL_ROWS = 16, BLOCK_DEPTH = 768, BLOCK_TILES = 3 };
#elif defined(__AVX__)
enum { TILE_ROWS = 6, TILE_VECTORS = 2, PANEL_ROWS = 6, BLOCK_DEPTH = 384, BLOCK_TILES = 12 };
#else
enum { TILE_ROWS = 4, TILE_VECTORS = 3, PANEL_ROWS = 4, BLOCK_DEPTH = 384, BLOCK_TILES = 12 };
#endif
enum {
    TILE_COLUMNS = TILE_VECTORS * LANES,
    BLOCK_ROWS = 2048,
    PACKED_AT_ONCE = 192,  // rows of the left operand
    THIN = 32,             // a depth or a width, as of a low-rank adapter
    AHEAD = 32,            // words by which the left operand is prefetched
};

// Whether bfloat16 is multiplied as it is. Otherwise it is widened, and as fast as float32.
int64_t multiplies_bfloat16(void) { return HAS_PAIRS; }

// A square of words, from `count` lines that each have `depth` elements left.
INLINE void pack_square(Word *out, int64_t width, Lines lines, int64_t offset, int64_t count,
                        int64_t depth, bool in_pairs) {
    Words square[LANES];
    #pragma GCC unroll 16
    for (int i = 0; i < LANES; i++, offset += lines.line_step) {
        if (i >= count) square[i] = (Words){0};
        else if (in_pairs) square[i] = read_pairs(lines.tensor, offset, depth);
        else square[i] = read_widened(lines.tensor, offset, depth);
        __builtin_prefetch(address(lines.tensor, offset + LANES * lines.line_step), 0, 2);
    }
    transpose(square);
    #pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        if (i * (in_pairs ? 2 : 1) < depth) *(Words *)(out + i * width) = square[i];
}

static void pack_edge(Word *out, int64_t width, Lines lines, int64_t offset, int64_t count,
                      int64_t depth, bool in_pairs) {
    pack_square(out, width, lines, offset, count, depth, in_pairs);
}

// For lines whose own elements are adjacent.
INLINE void pack_transposing(Panels panels, Lines lines, bool in_pairs) {
    int64_t whole = in_pairs ? 2 * LANES : LANES, width = panels.width, place = 0;
    for (int64_t line = 0; line < lines.count; line += panels.in_vector, place += LANES) {
        Word *out = panels.data + place / width * panels.room + place % width;
        for (int64_t depth = 0; depth < lines.depth; depth += whole, out += LANES * width) {
            int64_t offset = lines.offset + line * lines.line_step + depth;
            int64_t count = lines.count - line, rest = lines.depth - depth;
            if (count >= LANES && rest >= whole)
                pack_square(out, width, lines, offset, LANES, whole, in_pairs);
            else pack_edge(out, width, lines, offset, count, rest, in_pairs);
        }
    }
}

// For lines that lie side by side.
INLINE void pack_copying(Panels panels, Lines lines, bool in_pairs) {
    int64_t in_word = in_pairs ? 2 : 1, step = lines.depth_step;
    for (int64_t depth = 0; depth < lines.depth; depth += in_word) {
        int64_t offset = lines.offset + depth * step;
        for (int64_t i = 0; i < in_word; i++)
            prefetch(lines.tensor, offset + (8 + i) * step, lines.count);
        Word *out = panels.data + depth / in_word * panels.width;
        for (int64_t line = 0, in_panel = 0; line < lines.count;
             line += panels.in_vector, in_panel += LANES) {
            if (in_panel == panels.width) out += panels.room, in_panel = 0;
            Words words = read_widened(lines.tensor, offset + line, lines.count - line);
            if (in_pairs) words >>= 16;
            if (in_pairs && depth + 1 < lines.depth)
                words |= read_widened(lines.tensor, offset + step + line, lines.count - line);
            *(Words *)(out + in_panel) = words;
        }
    }
}

void pack(Panels panels, Lines lines, bool in_pairs) {
    Tensor own = *lines.tensor;  // The compiler then knows that no store changes it.
    lines.tensor = &own;
    if (lines.depth_step == 1 && in_pairs) pack_transposing(panels, lines, true);
    else if (lines.depth_step == 1) pack_transposing(panels, lines, false);
    else if (in_pairs) pack_copying(panels, lines, true);
    else pack_copying(panels, lines, false);
}

INLINE Vector multiply_add(Vector sums, const Word *factor, Vector others, bool in_pairs) {
#if HAS_PAIRS
    if (in_pairs)
        return _mm512_dpbf16_ps(sums, (__m512bh)others, (__m512bh)_mm512_set1_epi32(*factor));
#endif
    return sums + *(const float *)factor * others;
}

// Where a matrix of results or of earlier sums starts, and the elements between its rows.
typedef struct {
    void *data;
    int64_t step, is_half;
} Place;

INLINE Place from(Place place, int64_t row, int64_t column) {
    int64_t bytes = (row * place.step + column) * (place.is_half ? 2 : 4);
    return (Place){place.data ? (char *)place.data + bytes : NULL, place.step, place.is_half};
}

INLINE void store_vector(Place out, Vector sums) {
    if (!out.is_half) {
        *(Vector *)out.data = sums;
        return;
    }
#if HAS_PAIRS
    *(Halves *)out.data = (Halves)_mm512_cvtneps_pbh(sums);
#else
    for (int i = 0; i < LANES; i++) ((Half *)out.data)[i] = narrowed(sums[i]);
#endif
}

#define EACH_VECTOR                                                \
    _Pragma("GCC unroll 8") for (int i = 0; i < TILE_ROWS; i++) \
    _Pragma("GCC unroll 3") for (int j = 0; j < vectors; j++)

// out = left * right + in, for a tile that is `vectors` wide. `in` may be null.
INLINE void multiply_vectors(Place out, Place in, const Word *left, const Word *right,
                             int64_t words, int vectors, bool in_pairs) {
    Vector sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int64_t word = 0; word < words; word++, left += LANES, right += TILE_COLUMNS) {
        __builtin_prefetch(left + AHEAD * LANES);
        EACH_VECTOR sums[i][j] = multiply_add(sums[i][j], left + i, ((Vector *)right)[j], in_pairs);
    }
    if (in.data) EACH_VECTOR sums[i][j] += ((Vector *)((float *)in.data + i * in.step))[j];
    EACH_VECTOR store_vector(from(out, i, j * LANES), sums[i][j]);
}

__attribute__((noinline))  // so that nothing else competes for the registers
static void multiply_tile(const Place *out, const Place *in, const Word *left, const Word *right, int64_t words,
                          int64_t columns, bool in_pairs) {
#define MULTIPLY(vectors)                                                                 \
    (HAS_PAIRS && in_pairs ? multiply_vectors(*out, *in, left, right, words, vectors, true) \
                           : multiply_vectors(*out, *in, left, right, words, vectors, false))
    if (columns > 2 * LANES) MULTIPLY(TILE_VECTORS);
    else if (columns > LANES) MULTIPLY(2);
    else MULTIPLY(1);
}

// The same for a tile that the result's edge cuts short.
static void multiply_edge(Place out, Place in, const Word *left, const Word *right, int64_t words,
                          int64_t rows, int64_t columns, bool in_pairs) {
    _Alignas(64) float tile[TILE_ROWS][TILE_COLUMNS];
    Place whole = {tile, TILE_COLUMNS};
    multiply_tile(&whole, &(Place){NULL}, left, right, words, columns, in_pairs);
    for (int64_t i = 0; i < rows; i++) {
        const float *earlier = from(in, i, 0).data;
        for (int64_t j = 0; earlier && j < columns; j++) tile[i][j] += earlier[j];
        write_floats(&(Tensor){out.data, out.is_half}, i * out.step, tile[i], columns);
    }
}

INLINE Place place_of(const Tensor *matrix) {
    return matrix ? (Place){matrix->data, matrix->steps[0], matrix->is_half} : (Place){NULL};
}

typedef struct {
    const Tensor *left, *right;
    int64_t first_word, end_word;  // of the depth that all terms share
} Term;

typedef struct {
    const Tensor *result, *start;
    Term terms[2];
    bool in_pairs, is_thin;
    int64_t words, block_words, block_rows, block_columns, row_blocks;
    Word *packed_left, *scratch;
    int64_t scratch_each;
} Product;

static Product plan(const Tensor *result, const Tensor *left, const Tensor *right,
                    const Tensor *more_left, const Tensor *more_right, int64_t threads) {
    Product job = {result, .terms = {{left, right}, {more_left, more_right}},
                   .in_pairs = HAS_PAIRS && left->is_half};
    for (Term *term = job.terms; term < job.terms + 2 && term->left; term++) {
        term->first_word = job.words;
        term->end_word = job.words += pieces(term->left->sizes[1], job.in_pairs ? 2 : 1);
    }
    job.block_words = rounded_up(pieces(job.words, pieces(job.words, BLOCK_DEPTH)), LANES);
    // Each thread gets the same number of blocks: of columns where there are enough, else of rows.
    int64_t rows = result->sizes[0], tiles = pieces(result->sizes[1], TILE_COLUMNS);
    int64_t block_tiles = pieces(tiles, rounded_up(pieces(tiles, BLOCK_TILES), threads));
    int64_t row_blocks = larger(pieces(rows, BLOCK_ROWS), threads / pieces(tiles, block_tiles));
    job.block_columns = block_tiles * TILE_COLUMNS;
    job.is_thin = smaller(left->sizes[1], result->sizes[1]) <= THIN && rows > PACKED_AT_ONCE;
    job.block_rows = job.is_thin ? PACKED_AT_ONCE : rounded_up(pieces(rows, row_blocks), PANEL_ROWS);
    job.row_blocks = pieces(rows, job.block_rows);
    bool keeps_sums = result->is_half && job.words > job.block_words;
    job.scratch_each = job.block_columns * (job.block_words + (keeps_sums ? job.block_rows : 0));
    return job;
}

INLINE Word *left_panel(const Product *job, int64_t row) {
    return job->packed_left + row / PANEL_ROWS * LANES * job->words;
}

static void pack_left(const void *given, int64_t index, int64_t thread) {
    const Product *job = given;
    int64_t row = index * PACKED_AT_ONCE;
    int64_t rows = smaller(PACKED_AT_ONCE, job->result->sizes[0] - row);
    for (const Term *term = job->terms; term < job->terms + 2 && term->left; term++) {
        const int64_t *steps = term->left->steps;
        Lines lines = {term->left, row * steps[0], rows, steps[0], term->left->sizes[1], steps[1]};
        Word *start = left_panel(job, row) + term->first_word * LANES;
        pack((Panels){start, LANES, LANES * job->words, PANEL_ROWS}, lines, job->in_pairs);
    }
}

// Pack `words` of the right operands' depth from `word` on, for some of their columns.
static void pack_right(const Product *job, Word *block, int64_t word, int64_t words, int64_t column,
                       int64_t columns) {
    int64_t in_word = job->in_pairs ? 2 : 1;
    for (const Term *term = job->terms; term < job->terms + 2; term++) {
        int64_t first = larger(word, term->first_word), end = smaller(word + words, term->end_word);
        if (first >= end) continue;
        const int64_t *steps = term->right->steps, depth = (first - term->first_word) * in_word;
        int64_t count = smaller((end - first) * in_word, term->right->sizes[0] - depth);
        int64_t offset = depth * steps[0] + column * steps[1];
        Word *start = block + (first - word) * TILE_COLUMNS;
        pack((Panels){start, TILE_COLUMNS, TILE_COLUMNS * words, LANES},
             (Lines){term->right, offset, columns, steps[1], count, steps[0]}, job->in_pairs);
    }
}

static void multiply_block(const void *given, int64_t index, int64_t thread) {
    const Product job = *(const Product *)given;
    int64_t first_row = index % job.row_blocks * job.block_rows;
    int64_t first_column = index / job.row_blocks * job.block_columns;
    int64_t rows = smaller(job.block_rows, job.result->sizes[0] - first_row);
    int64_t columns = smaller(job.block_columns, job.result->sizes[1] - first_column);
    Word *block = job.scratch + thread * job.scratch_each;
    Place result = from(place_of(job.result), first_row, first_column);
    Place own_sums = {block + job.block_columns * job.block_words, job.block_columns};
    Place in = from(place_of(job.start), first_row, first_column);

    for (int64_t word = 0; word < job.words; word += job.block_words) {
        int64_t words = smaller(job.block_words, job.words - word);
        pack_right(&job, block, word, words, first_column, columns);
        Place out = result.is_half && word + words < job.words ? own_sums : result;
        for (int64_t panel = 0; panel < rows; panel += PANEL_ROWS)
            for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
                for (int64_t row = panel; row < smaller(panel + PANEL_ROWS, rows);
                     row += TILE_ROWS) {
                    const Word *left =
                        left_panel(&job, first_row + panel) + word * LANES + row - panel;
                    int64_t height = smaller(TILE_ROWS, rows - row);
                    int64_t width = smaller(TILE_COLUMNS, columns - column);
                    Place earlier = from(in, row, column), target = from(out, row, column);
                    for (int64_t i = 0; i < height; i++)
                        for (int j = 0; j < TILE_COLUMNS; j += 16)
                            __builtin_prefetch(from(target, i, j).data);
                    const Word *strip = block + column * words;
                    if (height == TILE_ROWS && width % LANES == 0)
                        multiply_tile(&target, &earlier, left, strip, words, width, job.in_pairs);
                    else multiply_edge(target, earlier, left, strip, words, height, width, job.in_pairs);
                }
        in = out;
    }
}

// A thin product is bound by memory, so one core takes some rows from start to finish.
static void multiply_rows(const void *given, int64_t index, int64_t thread) {
    const Product *job = given;
    pack_left(job, index, thread);
    for (int64_t block = 0; block < pieces(job->result->sizes[1], job->block_columns); block++)
        multiply_block(job, block * job->row_blocks + index, thread);
}

// The words of scratch memory that `product` needs.
int64_t product_scratch(const Tensor *result, const Tensor *left, const Tensor *right,
                        const Tensor *more_left, const Tensor *more_right, int64_t threads) {
    Product job = plan(result, left, right, more_left, more_right, threads);
    return pieces(left->sizes[0], PANEL_ROWS) * LANES * job.words + threads * job.scratch_each;
}

// result = left * right + more_left * more_right + start, for matrices that aren't empty. The
// operands have one type, any may be transposed, and the second pair may be null. `start` is null
// or float32. It may be the result itself, or a bias whose rows are 0 apart.
void product(const Tensor *result, const Tensor *left, const Tensor *right, const Tensor *more_left,
             const Tensor *more_right, const Tensor *start, const Tensor *scratch, int64_t threads) {
    Product job = plan(result, left, right, more_left, more_right, threads);
    job.start = start;
    job.packed_left = scratch->data;
    job.scratch = job.packed_left + pieces(left->sizes[0], PANEL_ROWS) * LANES * job.words;
    if (job.is_thin) {
        run_tasks(multiply_rows, &job, job.row_blocks, threads);
        return;
    }
    run_tasks(pack_left, &job, pieces(left->sizes[0], PACKED_AT_ONCE), threads);
    run_tasks(multiply_block, &job, job.row_blocks * pieces(result->sizes[1], job.block_columns),
              threads);
}
