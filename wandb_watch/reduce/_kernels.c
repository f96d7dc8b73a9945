/* Reductions that read float32 memory once and sum it in float64.
 *
 * They take raw addresses, and never write there. kernels.py, their one caller, checks that the memory exists.
 * `omp simd` only lets the compiler reorder a sum; no OpenMP library or thread is involved.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "fast math would lose the NaNs that these kernels are there to find"
#endif

/* The loader picks the AVX2 copy of a loop on a processor that has it. */
#define CLONED
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#undef CLONED
#define CLONED __attribute__((target_clones("avx2", "default")))
#endif
#endif

#define INLINE static inline __attribute__((always_inline))

/* The loops wait for memory, which delivers more from several distant places at once than from one. */
#define STREAMS 4

INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(int32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* The bits of |x|. They order as it does, with NaN above infinity, and every compiler vectorises their maximum. */
INLINE int32_t magnitude(float x) { return bits_of(x) & 0x7FFFFFFF; }

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

/* Memory of shape (outer, width, inner), which is reduced over its first and last axes. */
typedef struct {
    const float *data;
    Py_ssize_t outer, width, inner;
} Block;

/* The first of STREAMS equal stretches of the block. */
INLINE Block stretch(Block block) { return (Block){block.data, block.outer / STREAMS, block.width, block.inner}; }

INLINE Py_ssize_t size(Block block) { return block.outer * block.width * block.inner; }

/* The rows that are left after those stretches. */
INLINE Block rest(Block block) {
    return (Block){block.data + STREAMS * size(stretch(block)), block.outer % STREAMS, block.width, block.inner};
}

typedef struct {
    double sum;
    int32_t top; /* the largest `magnitude` */
    double *squares; /* of each unit */
} Moments;

INLINE void add_moments(Block block, int streams, Moments *into) {
    const float *x = block.data;
    const Py_ssize_t apart = size(block);
    double sum = into->sum;
    int32_t top = into->top;
    for (Py_ssize_t row = 0; row < block.outer; row++) {
        for (Py_ssize_t unit = 0; unit < block.width; unit++, x += block.inner) {
            double squares = 0;
#pragma omp simd reduction(+ : sum, squares) reduction(max : top)
            for (Py_ssize_t i = 0; i < block.inner; i++) {
                double some = 0, some_squares = 0;
                int32_t some_top = 0;
                for (int stream = 0; stream < streams; stream++) {
                    float value = x[stream * apart + i];
                    some += value;
                    some_squares += (double)value * value;
                    some_top = larger(some_top, magnitude(value));
                }
                sum += some;
                squares += some_squares;
                top = larger(top, some_top);
            }
            into->squares[unit] += squares;
        }
    }
    into->sum = sum;
    into->top = top;
}

CLONED static void sum_moments(Block block, Moments *into) {
    add_moments(stretch(block), STREAMS, into);
    add_moments(rest(block), 1, into);
}

typedef struct {
    float floor; /* a unit's mass sums |max(x, floor)| */
    float *high;
    double *mass;
} Units;

INLINE void add_units(Block block, int streams, Units into) {
    const float *x = block.data;
    const Py_ssize_t apart = size(block);
#define TAKE(i)                                               \
    for (int stream = 0; stream < streams; stream++) {        \
        float value = x[stream * apart + (i)];                \
        top = value > top ? value : top;                      \
        sum += fabsf(value < into.floor ? into.floor : value); \
    }
    for (Py_ssize_t row = 0; row < block.outer; row++) {
        if (block.inner == 1) {
#pragma omp simd
            for (Py_ssize_t unit = 0; unit < block.width; unit++) {
                float top = into.high[unit];
                double sum = into.mass[unit];
                TAKE(unit)
                into.high[unit] = top;
                into.mass[unit] = sum;
            }
            x += block.width;
            continue;
        }
        for (Py_ssize_t unit = 0; unit < block.width; unit++, x += block.inner) {
            float top = into.high[unit];
            double sum = into.mass[unit];
#pragma omp simd reduction(+ : sum) reduction(max : top)
            for (Py_ssize_t i = 0; i < block.inner; i++) TAKE(i)
            into.high[unit] = top;
            into.mass[unit] = sum;
        }
    }
}

CLONED static void sum_units(Block block, Units into) {
    for (Py_ssize_t unit = 0; unit < block.width; unit++) into.high[unit] = -INFINITY;
    add_units(stretch(block), STREAMS, into);
    add_units(rest(block), 1, into);
    for (Py_ssize_t unit = 0; unit < block.width; unit++) {
        if (isnan(into.mass[unit])) into.high[unit] = NAN; /* a comparison passes NaN by, and a sum does not */
    }
}

CLONED static double sum_differences(const float *a, const float *b, Py_ssize_t count) {
    const Py_ssize_t half = count / 2;
    double last = count % 2 ? (double)a[count - 1] - b[count - 1] : 0, squares = last * last;
#pragma omp simd reduction(+ : squares)
    for (Py_ssize_t i = 0; i < half; i++) {
        double early = (double)a[i] - b[i], late = (double)a[half + i] - b[half + i];
        squares += early * early + late * late;
    }
    return squares;
}

/* exp(x) to float32's precision, for x from -87 to 0. A call of expf would stop a loop from being vectorised. */
INLINE float exponential(float x) {
    int32_t halvings = (int32_t)(0.5f - x * 1.44269504f);
    /* ln 2 comes in two terms, the first so short that its product is exact. */
    float r = x + halvings * 0.693359375f - halvings * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return from_bits((127 - halvings) << 23) * (1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail))));
}

/* Swaps between a float's bits and an integer in the same order. */
INLINE int32_t ordered(int32_t bits) { return bits ^ ((bits >> 31) & 0x7FFFFFFF); }

/* Each row's largest logit, then the entropy of each row's softmax, then each row's log Z. */
CLONED static void softmax_rows(const float *x, Py_ssize_t rows, Py_ssize_t length, double *into) {
    double *tops = into, *entropies = tops + rows, *log_z = entropies + rows;
    const int32_t farthest = magnitude(60); /* this limit keeps 0 * -inf out of the sum */
    for (Py_ssize_t row = 0; row < rows; row++, x += length) {
        int32_t high = INT32_MIN, largest = 0;
#pragma omp simd reduction(max : high, largest)
        for (Py_ssize_t i = 0; i < length; i++) {
            high = larger(high, ordered(bits_of(x[i])));
            largest = larger(largest, magnitude(x[i]));
        }
        const float top = isnan(from_bits(largest)) ? NAN : from_bits(ordered(high));
        float total = 0, weighted = 0;
#pragma omp simd reduction(+ : total, weighted)
        for (Py_ssize_t i = 0; i < length; i++) {
            int32_t bits = magnitude(top - x[i]);
            float gap = from_bits(bits < farthest ? bits : farthest), weight = exponential(-gap);
            total += weight;
            weighted += weight * gap;
        }
        tops[row] = top;
        entropies[row] = isfinite(top) ? log(total) + (double)weighted / total : NAN;
        log_z[row] = top + log(total);
    }
}

/* Other Python threads run meanwhile, unless getting the lock back could take longer than the loop. */
static PyThreadState *unlock(Py_ssize_t count) { return count > 65536 ? PyEval_SaveThread() : NULL; }

static void relock(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

/* A converter for PyArg_ParseTuple. */
static int address(PyObject *number, void *into) {
    *(void **)into = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *moments(PyObject *module, PyObject *args) {
    const float *data;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O&n", address, &data, &count)) return NULL;
    double squares = 0;
    Moments found = {0, 0, &squares};
    Block most = {data, STREAMS, 1, count / STREAMS};
    PyThreadState *state = unlock(count);
    sum_moments(most, &found);
    sum_moments((Block){data + size(most), 1, 1, count % STREAMS}, &found);
    relock(state);
    return Py_BuildValue("dndd", from_bits(found.top), count, squares, found.sum);
}

static PyObject *chunked_moments(PyObject *module, PyObject *args) {
    Block block;
    if (!PyArg_ParseTuple(args, "O&nnn", address, &block.data, &block.outer, &block.width, &block.inner)) return NULL;
    Moments found = {0, 0, calloc(block.width, sizeof(double))};
    if (!found.squares) return PyErr_NoMemory();
    PyThreadState *state = unlock(size(block));
    sum_moments(block, &found);
    relock(state);
    PyObject *result =
        Py_BuildValue("dy#d", found.sum, found.squares, block.width * sizeof(double), from_bits(found.top));
    free(found.squares);
    return result;
}

static PyObject *distance(PyObject *module, PyObject *args) {
    const float *a, *b;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O&O&n", address, &a, address, &b, &count)) return NULL;
    PyThreadState *state = unlock(count);
    double squares = sum_differences(a, b, count);
    relock(state);
    return PyFloat_FromDouble(sqrt(squares));
}

static PyObject *units(PyObject *module, PyObject *args) {
    Block block;
    Units found;
    if (!PyArg_ParseTuple(args, "O&nnnf", address, &block.data, &block.outer, &block.width, &block.inner, &found.floor))
        return NULL;
    double *both = calloc(block.width, 2 * sizeof(double) + sizeof(float));
    if (!both) return PyErr_NoMemory();
    found.mass = both + block.width;
    found.high = (float *)(found.mass + block.width);
    PyThreadState *state = unlock(size(block));
    sum_units(block, found);
    relock(state);
    for (Py_ssize_t unit = 0; unit < block.width; unit++) both[unit] = found.high[unit];
    PyObject *result = PyBytes_FromStringAndSize((char *)both, 2 * block.width * sizeof(double));
    free(both);
    return result;
}

static PyObject *softmax(PyObject *module, PyObject *args) {
    const float *data;
    Py_ssize_t rows, length;
    if (!PyArg_ParseTuple(args, "O&nn", address, &data, &rows, &length)) return NULL;
    double *found = calloc(3 * rows, sizeof(double));
    if (!found) return PyErr_NoMemory();
    PyThreadState *state = unlock(rows * length);
    softmax_rows(data, rows, length, found);
    relock(state);
    PyObject *result = PyBytes_FromStringAndSize((char *)found, 3 * rows * sizeof(double));
    free(found);
    return result;
}

static PyMethodDef methods[] = {
    {"moments", moments, METH_VARARGS, "(address, count) -> largest magnitude, count, sum of squares, sum"},
    {"chunked_moments", chunked_moments, METH_VARARGS, "(address, outer, width, inner) -> sum, squares by unit, largest"},
    {"distance", distance, METH_VARARGS, "(address, address, count) -> L2 norm of the difference"},
    {"units", units, METH_VARARGS, "(address, outer, width, inner, floor) -> float64 maxima, then masses"},
    {"softmax", softmax, METH_VARARGS, "(address, rows, length) -> float64 maxima, entropies and log Z"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED /* or importing this would turn the lock back on for the whole job */
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods, slots};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
