/* The servers of the capacity study. They share neither latbench's step formula nor its scheduler.
 * Every step is run, with noise and drift. Memory is paged, and prompts take it a chunk at a time. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    double floor_s, token_s, tile, sequence_s, context_s, attention_s, eager_s, noise, prefill_noise, drift, drift_s;
    double slots, budget, kv_tokens, prefill_first, lookahead, shortest_first, drafts, acceptance;
    double replicas, routing, front_end_s, delay_s, emit_s, newest_first, static_batches;
} Server;
enum { ROUND_ROBIN, RANDOM, LEAST_REQUESTS };
typedef struct { int *queue, *batch, head, tail, size, closed; double now_s, last_step_s, blocks; } Replica;
typedef struct { double arrived_s; int prompt, cached, output, computed, generated, blocks, chunk; } Request;

static unsigned long long state;
static double uniform(void) { state = state * 6364136223846793005ULL + 1442695040888963407ULL; return (state >> 11) / 9007199254740992.0; }
static double normal(void) { return (uniform() + uniform() + uniform() - 1.5) * 2; }
static Request *requests;
static double *first_s, *last_s, *events_s, clock_s, phases[3];
static const long *event_starts;
static long *event_counts;

/* Dense layers cost the more of reading the weights and of computing whole tiles. CUDA graphs pad small batches. */
static double step_s(const Server *s, double at_s, int sequences, double tokens, int prefill, double context, double pairs) {
    double padded = sequences > 4 ? ceil(sequences / 8.0) * 8 : sequences;
    double compute = s->token_s * (tokens < 64 ? tokens : ceil(tokens / s->tile) * s->tile);
    double dense = sqrt(s->floor_s * s->floor_s + compute * compute);
    double total = dense + s->sequence_s * padded + s->context_s * context + s->attention_s * pairs + (prefill ? s->eager_s : 0);
    double swing = 0, turns = (clock_s + at_s) / s->drift_s * 2 * M_PI;
    if (s->drift) swing = sin(turns + phases[0]) + sin(2.7 * turns + phases[1]);
    return total * (1 + s->drift * swing) * (1 + (prefill ? s->prefill_noise : s->noise) * normal());
}

static int grow(const Server *s, Replica *r, Request *q, int tokens) {
    int missing = (q->computed + tokens - q->cached + 15) / 16 - q->blocks;
    if (missing <= 0) return 1;
    if ((r->blocks + missing) * 16 > s->kv_tokens) return 0;
    r->blocks += missing, q->blocks += missing;
    return 1;
}

static void emit(int id, double at_s) {
    if (!requests[id].generated) first_s[id] = at_s;
    last_s[id] = at_s;
    if (events_s) events_s[event_starts[id] + event_counts[id]++] = at_s;
}

static void step(const Server *s, Replica *r) {
    double seen_s = r->now_s - (r->size ? s->lookahead * r->last_step_s : 0), context = 0, pairs = 0, tokens = 0;
    int room = s->budget, preempted = 0, sequences = 0, prefill = 0;
    int can_admit = r->head < r->tail && requests[r->queue[r->head]].arrived_s <= seen_s && r->size < s->slots;
    if (can_admit) {
        Request *q = &requests[r->queue[r->head]];
        can_admit = r->blocks * 16 + q->prompt + q->generated - q->cached < 0.99 * s->kv_tokens || !r->size;
    }
    int has_prompt = r->size && requests[r->batch[r->size - 1]].computed + 1 < requests[r->batch[r->size - 1]].prompt;
    int stall = s->prefill_first && (can_admit || has_prompt);
    for (int k = 0; k < r->size; k++) {
        Request *q = &requests[r->batch[k]];
        int left = q->prompt + q->generated - q->computed;
        q->chunk = stall && left == 1 && q->generated ? 0 : left < room ? left : room;
        while (q->chunk && !grow(s, r, q, q->chunk) && r->size > 1) {
            int id = r->batch[--r->size];
            r->blocks -= requests[id].blocks, requests[id].blocks = 0, preempted = 1;
            r->queue[s->newest_first ? r->tail++ : --r->head] = id;
            if (r->size == k) break;
        }
        if (k < r->size) room -= q->chunk;
    }
    if (!r->size) r->closed = 0;
    while (!preempted && !r->closed && room > 0 && r->head < r->tail && r->size < s->slots) {
        if (s->shortest_first)
            for (int k = r->head + 1; k < r->tail && k < r->head + 64 && requests[r->queue[k]].arrived_s <= seen_s; k++)
                if (requests[r->queue[k]].prompt < requests[r->queue[r->head]].prompt) {
                    int id = r->queue[k];
                    r->queue[k] = r->queue[r->head], r->queue[r->head] = id;
                }
        Request *q = &requests[r->queue[s->newest_first ? r->tail - 1 : r->head]];
        int left = q->prompt + q->generated - q->cached;
        if (q->arrived_s > seen_s || (r->size && r->blocks * 16 + left >= 0.99 * s->kv_tokens)) break;
        q->computed = q->cached, q->chunk = left < room ? left : room;
        grow(s, r, q, q->chunk);
        room -= q->chunk, r->batch[r->size++] = r->queue[s->newest_first ? --r->tail : r->head++];
    }
    if (s->static_batches && room > 0) r->closed = 1;
    for (int k = 0; k < r->size; k++) {
        Request *q = &requests[r->batch[k]];
        if (q->chunk == 1 && q->generated) sequences++, tokens += 1 + s->drafts, context += q->computed;
        else if (q->chunk) prefill = 1, tokens += q->chunk, pairs += q->chunk * (q->computed + q->chunk / 2.0);
    }
    r->now_s += r->last_step_s = step_s(s, r->now_s, sequences, tokens, prefill, context, pairs);
    int kept = 0, emitted = 0;
    for (int k = 0; k < r->size; k++) {
        int id = r->batch[k];
        Request *q = &requests[id];
        q->computed += q->chunk;
        if (q->chunk && q->computed == q->prompt + q->generated) {
            emit(id, r->now_s + s->delay_s / 2 + s->emit_s * emitted++ + (events_s ? 1e-4 * uniform() : 0));
            for (int draft = 0; q->generated && draft < s->drafts && q->generated + 1 < q->output && uniform() < s->acceptance; draft++)
                q->generated++, q->computed++;
            q->generated++;
        }
        if (q->generated < q->output) r->batch[kept++] = id;
        else r->blocks -= q->blocks;
    }
    r->size = kept;
}

static void advance(const Server *s, Replica *r, double until_s) {
    while (r->size || r->head < r->tail) {
        if (!r->size) r->now_s = fmax(r->now_s, requests[r->queue[r->head]].arrived_s);
        if (r->now_s >= until_s) return;
        step(s, r);
    }
}

/* `events` may be null. `started_s` is the time since the server started, for its drift. */
void serve(const Server *s, long seed, long drift_seed, double started_s, long count, const double *sent_s, const long *prompt,
           const long *cached, const long *output, double *first, double *last, double *events, const long *starts, long *counts) {
    state = drift_seed * 2654435761ULL + 1, uniform();
    for (int k = 0; k < 3; k++) phases[k] = 2 * M_PI * uniform();
    state = seed * 40503ULL + 7, clock_s = started_s;
    first_s = first, last_s = last, events_s = events, event_starts = starts, event_counts = counts;
    requests = calloc(count, sizeof *requests);
    int replicas = s->replicas;
    Replica pool[replicas];
    memset(pool, 0, sizeof pool);
    for (int k = 0; k < replicas; k++) pool[k].queue = malloc(count * sizeof(int)), pool[k].batch = malloc(s->slots * sizeof(int));
    double front_s = 0;
    for (long id = 0; id < count; id++) {
        front_s = fmax(front_s, sent_s[id]) + s->front_end_s * (1 + 0.2 * normal());
        requests[id] = (Request){front_s + s->delay_s / 2, prompt[id], cached[id], output[id]};
        int chosen = s->routing == RANDOM ? uniform() * replicas : id % replicas, fewest = 1 << 30;
        for (int k = 0; k < replicas; k++) {
            Replica *r = &pool[(id + k) % replicas];
            advance(s, r, requests[id].arrived_s);
            if (s->routing == LEAST_REQUESTS && r->size + r->tail - r->head < fewest) fewest = r->size + r->tail - r->head, chosen = r - pool;
        }
        pool[chosen].queue[pool[chosen].tail++] = id;
    }
    for (int k = 0; k < replicas; k++) advance(s, &pool[k], INFINITY), free(pool[k].queue), free(pool[k].batch);
    free(requests);
}
