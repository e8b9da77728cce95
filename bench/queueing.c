/* The simulator's engine with its steps smoothed out, for studies that need billions of requests.
 * Requests wait for a slot. A prefill holds up all decoding, and decoding slows with the batch. */
#include <math.h>

typedef struct { double done; long index; } Job;

static void push(Job *heap, long size, Job job) {
    for (; size && heap[(size - 1) / 2].done > job.done; size = (size - 1) / 2) heap[size] = heap[(size - 1) / 2];
    heap[size] = job;
}

static void pop(Job *heap, long last) {
    long at = 0;
    for (long child = 1; child < last; at = child, child = 2 * child + 1) {
        child += child + 1 < last && heap[child + 1].done < heap[child].done;
        if (heap[child].done >= heap[last].done) break;
        heap[at] = heap[child];
    }
    heap[at] = heap[last];
}

void serve(long count, long slots, double step_s, double sequence_s, const double *arrived_s, const double *prefill_s,
           const double *tokens, double *first_s, double *last_s) {
    Job batch[slots];
    double now_s = 0, steps = 0;
    for (long next = 0, size = 0; size || next < count;) {
        double pace_s = step_s + sequence_s * size;
        double ends_s = size ? now_s + (batch[0].done - steps) * pace_s : INFINITY;
        if (size < slots && next < count && arrived_s[next] < ends_s) {
            steps += fmax(0, arrived_s[next] - now_s) / pace_s;
            first_s[next] = now_s = fmax(now_s, arrived_s[next]) + prefill_s[next];
            push(batch, size++, (Job){steps + tokens[next], next});
            next++;
        } else {
            steps = batch[0].done;
            last_s[batch[0].index] = now_s = ends_s;
            pop(batch, --size);
        }
    }
}
