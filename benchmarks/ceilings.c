// Measures this machine's memory bandwidth and peak FLOP/s, with no code of kvrelay's.
//
// Usage: ceilings CPU...
// It runs one thread on each CPU, and prints bytes/s, FLOP/s and the name of the instruction.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512BF16__)
#include <immintrin.h>
#define INSTRUCTION "AVX-512 BF16"
#define FLOPS_PER_LANE 4
#define ACCUMULATE(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define INSTRUCTION "float32 multiply-add"
#define FLOPS_PER_LANE 2
#define ACCUMULATE(sum, a, b) ((sum) + (a) * (b))
#endif

// A tile of ROWS x COLUMNS sums fills the registers, and its operands stay in the L1 cache.
enum { ROWS = 6, COLUMNS = LANES == 16 ? 4 : 2, DEPTH = 64, TILES = 20000 };
enum { ATTEMPTS = 12 };
enum { CACHE_LINE_BYTES = 64, PREFETCH_BYTES = 2048, HUGE_PAGE_BYTES = 2 << 20 };
// Each thread reads a buffer of its own, which is far larger than its caches.
static const size_t BUFFER_BYTES = 256 << 20;
// Repeated, this byte is a small normal number both in float32 and in bfloat16.
static const int FILL_BYTE = 0x3c;

static pthread_barrier_t barrier;
// Successive barriers alternate between these two, so that a quick thread cannot overwrite a time
// that a slow thread has yet to read.
static double last_arrival_s[2];

// Waits for every thread, and returns the time at which the last one arrived.
static double wait_for_all(int *barriers_passed) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  *barriers_passed += 1;
  double *arrival_s = &last_arrival_s[*barriers_passed % 2];
  struct timespec now;
  pthread_mutex_lock(&lock);
  clock_gettime(CLOCK_MONOTONIC, &now);
  *arrival_s = now.tv_sec + 1e-9 * now.tv_nsec;
  pthread_mutex_unlock(&lock);
  pthread_barrier_wait(&barrier);
  return *arrival_s;
}

// Reads the whole buffer, as `parts` equal parts that advance side by side.
static void read_buffer(const Words *buffer, size_t parts) {
  size_t length = BUFFER_BYTES / sizeof(Words) / parts;
  Words sum = {0};
  for (size_t offset = 0; offset < length; offset += 4) {
    for (const Words *next = buffer + offset; next < buffer + parts * length; next += length) {
      for (size_t line = 0; line < 4 * sizeof(Words); line += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)next + PREFETCH_BYTES + line);
      sum += (next[0] ^ next[1]) + (next[2] ^ next[3]);
    }
  }
  volatile Words kept = sum;  // Otherwise the compiler would drop the loop.
  (void)kept;
}

// Runs the inner loop of a matmul TILES times, on the same operands.
static void multiply(const Floats *operands) {
  const Floats *end = operands + DEPTH * (COLUMNS + 1);
  Floats sums[ROWS][COLUMNS] = {0};
  for (int tile = 0; tile < TILES; tile++) {
    for (const Floats *next = operands; next < end; next += COLUMNS + 1) {
#pragma GCC unroll 8
      for (int row = 0; row < ROWS; row++) {
        // Subtracting a vector of zeros copies the scalar into every lane.
        Floats broadcast = ((const float *)next)[row] - (Floats){0};
#pragma GCC unroll 8
        for (int column = 0; column < COLUMNS; column++)
          sums[row][column] = ACCUMULATE(sums[row][column], broadcast, next[column]);
      }
    }
  }
  volatile Floats kept;  // Otherwise the compiler would drop the loop.
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * COLUMNS; i++) kept = sums[i / COLUMNS][i % COLUMNS];
  (void)kept;
}

// All threads see the same times, so only the one on this CPU records them.
static char *first_cpu;
static double best_read_s = INFINITY;
static double best_multiply_s = INFINITY;

// Runs one thread's attempts. `cpu` is the number of its CPU, as a string.
static void *measure(void *cpu) {
  cpu_set_t affinity;
  CPU_ZERO(&affinity);
  CPU_SET(atoi(cpu), &affinity);
  void *buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
  if (!buffer || sched_setaffinity(0, sizeof affinity, &affinity)) {
    perror("ceilings");
    exit(1);
  }
  madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
  memset(buffer, FILL_BYTE, BUFFER_BYTES);

  int barriers_passed = 0;
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    // Processors differ in how many parts they read fastest, so 1, 2, 4 and 8 are all tried.
    size_t parts = 1 << (attempt % 4);
    double began_s = wait_for_all(&barriers_passed);
    read_buffer(buffer, parts);
    double read_ended_s = wait_for_all(&barriers_passed);
    multiply(buffer);
    double multiply_ended_s = wait_for_all(&barriers_passed);

    if (cpu != first_cpu) continue;
    double read_s = read_ended_s - began_s;
    double multiply_s = multiply_ended_s - read_ended_s;
    if (read_s < best_read_s) best_read_s = read_s;
    if (multiply_s < best_multiply_s) best_multiply_s = multiply_s;
  }
  return NULL;
}

int main(int argc, char **argv) {
  int threads = argc - 1;
  pthread_t others[argc];
  first_cpu = argv[1];
  pthread_barrier_init(&barrier, NULL, threads);
  for (int i = 2; i < argc; i++) pthread_create(&others[i], NULL, measure, argv[i]);
  measure(first_cpu);

  double flops_per_thread = (double)TILES * DEPTH * ROWS * COLUMNS * LANES * FLOPS_PER_LANE;
  double bytes_per_s = threads * BUFFER_BYTES / best_read_s;
  double flops_per_s = threads * flops_per_thread / best_multiply_s;
  printf("%g %g %s\n", bytes_per_s, flops_per_s, INSTRUCTION);
}
