#include "looking.h"

#define PERIOD_WAITS 64
#define GAIN_MIN 1.15
#define FAILURES_MAX 2
#define PERIODS_ON_MAX 512 /* Then sleeping is timed again, since the traffic may have changed. */
#define REST_MIN 3 /* One period alone may hold a pause, after which anything would be a gain. */
#define REST_MAX 96

static void turn(looking *l, bool on) {
    l->is_on = on;
    l->periods = l->failures = 0;
}

void looking_note_wait(looking *l, uint64_t now_ns) {
    if (++l->waits < PERIOD_WAITS) return;
    double rate = (double)l->size / (double)(now_ns - l->began_ns + 1);
    l->waits = 0, l->size = 0, l->began_ns = now_ns;
    if (!l->is_on) {
        /* Earlier periods are forgotten, or one lucky stretch would make every trial fail. */
        uint64_t left = most(l->rest, REST_MIN) - l->periods++;
        if (left >= REST_MIN || rate > l->sleeping_rate) l->sleeping_rate = rate;
        if (left == 1) turn(l, true);
        return;
    }
    l->failures = rate > GAIN_MIN * l->sleeping_rate ? 0 : l->failures + 1;
    if (++l->periods > 2 * FAILURES_MAX) l->rest = 0;
    if (l->failures == FAILURES_MAX) l->rest = (uint32_t)least(2 * most(l->rest, REST_MIN), REST_MAX);
    if (l->failures == FAILURES_MAX || l->periods == PERIODS_ON_MAX) turn(l, false);
}
