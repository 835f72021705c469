// The least that a step of a workload can cost on one core: no checks, no autograd and no copies.
// TABLES, ROWS, WIDTH, BATCH and BAG are compiled in. The rule is row-wise Adagrad.
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { VECTORS = WIDTH / LANES, IDS = BATCH * BAG, STRIPE = 256, AHEAD = WIDTH > 64 ? 8 : WIDTH > 16 ? 16 : 24 };
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct { Vector part[VECTORS]; } Row;

static inline void prefetch(const Row *row) {
  for (int byte = 0; byte < (int)sizeof(Row); byte += 64) __builtin_prefetch((const char *)row + byte);
}

static inline void add(Row *sum, const Row *row) {
  for (int v = 0; v < VECTORS; v++) sum->part[v] += row->part[v];
}

// `ids` is [TABLES, IDS], with room to read AHEAD more. `out` is [BATCH, TABLES].
void look_up(const Row *tables, const int64_t *ids, Row *out) {
  for (int stripe = 0; stripe < BATCH; stripe += STRIPE)
    for (int t = 0; t < TABLES; t++) {
      const Row *table = tables + (int64_t)t * ROWS;
      const int64_t *id = ids + (int64_t)t * IDS + stripe * BAG;
      for (int i = 0; i < AHEAD; i++) prefetch(table + id[i]);
      for (int bag = stripe; bag < stripe + STRIPE; bag++) {
        Row sum = {0};
        if (bag + 4 < BATCH) prefetch(out + (bag + 4) * TABLES + t);
        for (int i = 0; i < BAG; i++, id++) prefetch(table + id[AHEAD]), add(&sum, table + *id);
        out[bag * TABLES + t] = sum;
      }
    }
}

static inline void move(Row *row, float *state, const Row *gradient) {
  Vector squares = {0};
  float total = 0;
  for (int v = 0; v < VECTORS; v++) squares += gradient->part[v] * gradient->part[v];
  for (int lane = 0; lane < LANES; lane++) total += squares[lane];
  float rate = 0.01f / (sqrtf(*state += total / WIDTH) + 1e-8f);
  for (int v = 0; v < VECTORS; v++) row->part[v] -= rate * gradient->part[v];
}

// Each row's place among a table's distinct rows, from 1; and 0 between updates.
static int32_t places[ROWS], distinct[IDS + AHEAD + 2], last[IDS + AHEAD + 2], earlier[IDS];
static Row sums[IDS * WIDTH <= 1 << 18 ? IDS + 2 : 1];

// Where the sums fit the cache they are made in the order of the batch. Otherwise each row's occurrences are chained.
void update(Row *tables, float *states, const int64_t *ids, const Row *gradients) {
  const int chained = sizeof(sums) == sizeof(Row);
  for (int t = 0; t < TABLES; t++, tables += ROWS, states += ROWS, ids += IDS, gradients++) {
    int count = 0;
    for (int i = 0; i < IDS; i++) {
      __builtin_prefetch(places + ids[i + AHEAD]);
      int before = places[ids[i]], is_new = -(before == 0);
      distinct[count + 1] = ids[i], count -= is_new;
      int place = places[ids[i]] = before | (count & is_new);
      if (chained) {
        earlier[i] = last[before], last[place] = i + 1;
        continue;
      }
      if (i + AHEAD < IDS) prefetch(gradients + (i + AHEAD) / BAG * TABLES);
      if (WIDTH <= 32) prefetch(tables + ids[i]), __builtin_prefetch(states + ids[i]);
      Row sum = sums[before];
      add(&sum, gradients + i / BAG * TABLES);
      sums[place] = sum;
    }
    for (int place = 1; place <= count; place++) {
      int row = distinct[place], coming = place + AHEAD <= count ? place + AHEAD : place;
      prefetch(tables + distinct[coming]), __builtin_prefetch(states + distinct[coming]);
      Row sum = {0};
      if (chained) {
        prefetch(gradients + (last[coming] - 1) / BAG * TABLES);
        for (int i = last[place]; i; i = earlier[i - 1]) add(&sum, gradients + (i - 1) / BAG * TABLES);
      }
      move(tables + row, states + row, chained ? &sum : sums + place);
      places[row] = 0;
    }
  }
}
