/* A copy whose stores bypass the processor's cache. memcpy does that only for sizes near the
   cache's own, which on a server is far more than a staging buffer. It hashes each piece just
   before copying it, so that memory is read once, and it gives up the GIL once for all of them. */

#include <Python.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

enum { LINE = 64, HALF_LINE = 32, AHEAD = 4096 };

/* One line after another: interleaving pages gains a little on Intel and loses threefold on AMD. */
__attribute__((target("avx2"))) static void stream(char *target, const char *source, size_t size) {
    size_t done = -(uintptr_t)target % LINE;
    if (done > size)
        done = size;
    memcpy(target, source, done);
    for (; size - done >= LINE; done += LINE) {
        /* The hardware's own prefetch stops at each page. One beyond the source is ignored. */
        _mm_prefetch((const char *)((uintptr_t)source + done + AHEAD), _MM_HINT_T1);
        for (size_t half = 0; half < LINE; half += HALF_LINE) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(source + done + half));
            _mm256_stream_si256((__m256i *)(target + done + half), bytes);
        }
    }
    memcpy(target + done, source + done, size - done);
    _mm_sfence(); /* these stores are unordered, and the GPU reads them next */
}

typedef uint64_t (*Hash)(const void *, size_t);

static void copy_pieces(char *target, const char *source, const uint64_t *sizes, uint64_t *hashes,
                        size_t count, Hash hash) {
    for (size_t piece = 0, at = 0; piece < count; at += sizes[piece++]) {
        if (hash)
            hashes[piece] = hash(source + at, sizes[piece]);
        if (target != source)
            stream(target + at, source + at, sizes[piece]);
    }
}

/* copy(target, source, sizes, hashes, address of the hash function or 0) */
static PyObject *copy(PyObject *module, PyObject *arguments) {
    Py_buffer target, source, sizes, hashes;
    unsigned long long hash;
    if (!PyArg_ParseTuple(arguments, "w*y*y*w*K", &target, &source, &sizes, &hashes, &hash))
        return NULL;
    size_t count = (size_t)sizes.len / sizeof(uint64_t), left = (size_t)source.len;
    int fits = target.len == source.len && sizes.len == hashes.len;
    for (size_t piece = 0; fits && piece < count; piece++) {
        uint64_t size = ((const uint64_t *)sizes.buf)[piece];
        fits = size <= left;
        left -= size;
    }
    if ((fits = fits && !left)) {
        Py_BEGIN_ALLOW_THREADS
        copy_pieces(target.buf, source.buf, sizes.buf, hashes.buf, count, (Hash)(uintptr_t)hash);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&source);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&hashes);
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "the target, source and pieces differ in size");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_streaming", .m_methods = methods};

PyMODINIT_FUNC PyInit__streaming(void) {
    if (!__builtin_cpu_supports("avx2"))
        return PyErr_Format(PyExc_ImportError, "this processor lacks AVX2");
    return PyModuleDef_Init(&definition);
}
