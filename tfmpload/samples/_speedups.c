/* Two loops of a worker that NumPy can't run at full speed.
 *
 * This module is optional. Without it, samples/twister.py and samples/arrays.py get the same bytes
 * from NumPy, more slowly.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define TWISTER_WORDS 624
#define CACHE_LINE 64
#define WITHOUT_GIL_FROM (2 << 20) /* A shorter copy is over before another thread could start. */

#if defined(__x86_64__) && defined(__GLIBC__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

/* An ordinary store first reads the line that it overwrites. A streaming store doesn't. */
__attribute__((target("avx"))) static void stream(char *to, const char *from, size_t size) {
    size_t done = -(uintptr_t)to % CACHE_LINE;
    done = done < size ? done : size;
    memcpy(to, from, done);
    for (; done + CACHE_LINE <= size; done += CACHE_LINE) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + done));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + done) + 1);
        _mm256_stream_si256((__m256i *)(to + done), low);
        _mm256_stream_si256((__m256i *)(to + done) + 1, high);
    }
    memcpy(to + done, from + done, size - done);
    _mm_sfence();
}
#endif

static void copy(char *to, const char *from, size_t size) {
#if defined(__x86_64__) && defined(__GNUC__)
    /* On an AMD EPYC this doubles the rate. Other processors have not been measured. */
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx")) {
        stream(to, from, size);
        return;
    }
#endif
    memcpy(to, from, size);
}

/* Copies the value's bytes into that row of the target, if both are plain blocks that fit. */
static int copied(PyObject *target, Py_ssize_t row, PyObject *value) {
    Py_buffer to, from;
    if (PyObject_GetBuffer(value, &from, PyBUF_STRIDES) < 0) {
        return 0;
    }
    if (PyObject_GetBuffer(target, &to, PyBUF_ND | PyBUF_WRITABLE) < 0) {
        PyBuffer_Release(&from);
        return 0;
    }
    int has_row = to.ndim && 0 <= row && row < to.shape[0];
    int fits = has_row && to.len / to.shape[0] == from.len && PyBuffer_IsContiguous(&from, 'C');
    if (fits) {
        PyThreadState *thread = from.len < WITHOUT_GIL_FROM ? NULL : PyEval_SaveThread();
        copy((char *)to.buf + row * from.len, from.buf, from.len);
        if (thread) {
            PyEval_RestoreThread(thread);
        }
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return fits;
}

static PyObject *set_row(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "set_row takes target, row and value.");
    }
    Py_ssize_t row = PyLong_AsSsize_t(args[1]);
    if (!PyErr_Occurred() && copied(args[0], row, args[2])) {
        Py_RETURN_NONE;
    }
    PyErr_Clear();
    return PyObject_SetItem(args[0], args[1], args[2]) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The same as `hashed` in samples/hashing.py. */
ALSO_FOR_AVX2 static void hash_words(char *words, uint64_t key, uint64_t number) {
    const uint64_t step = 0x9E3779B97F4A7C15;
    uint64_t counter = number * (TWISTER_WORDS / 2) * step + key;
    for (size_t place = 0; place < TWISTER_WORDS / 2; place++, counter += step) {
        uint64_t bits = (counter ^ counter >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        bits ^= bits >> 31;
        memcpy(words + 8 * place, &bits, 8);
    }
}

static PyObject *fill_state(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "fill_state takes memory, key and number.");
    }
    uint64_t key = PyLong_AsUnsignedLongLongMask(args[1]);
    uint64_t number = PyErr_Occurred() ? 0 : PyLong_AsUnsignedLongLongMask(args[2]);
    Py_buffer state;
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &state, PyBUF_WRITABLE) < 0) {
        return NULL;
    }
    if (state.len != 4 * (TWISTER_WORDS + 1)) {
        PyBuffer_Release(&state);
        return PyErr_Format(PyExc_ValueError, "A state is %d words.", TWISTER_WORDS + 1);
    }
    hash_words(state.buf, key, number);
    memset((char *)state.buf + 4 * TWISTER_WORDS, 0, 4);
    PyBuffer_Release(&state);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"set_row", (PyCFunction)(void (*)(void))set_row, METH_FASTCALL, NULL},
    {"fill_state", (PyCFunction)(void (*)(void))fill_state, METH_FASTCALL, NULL},
    {NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tfmpload.samples._speedups", NULL, 0, methods};

PyMODINIT_FUNC PyInit__speedups(void) { return PyModuleDef_Init(&module); }
