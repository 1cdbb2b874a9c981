/* A queue pair's lock, the state that it shows to Python, and its end. */
#include <sys/eventfd.h>

#include "engine.h"

void qp_lock(struct qp *qp)
{
    qp->contenders++;
    pthread_mutex_lock(&qp->lock);
    qp->contenders--;
}

bool qp_is_reading(const struct qp *qp)
{
    return qp->running && !qp->failure && !qp->eof && !qp->paused &&
           (qp->stopped || !qp->halt.check);
}

static unsigned flag(bool holds, enum state state)
{
    return holds ? state : 0;
}

/* Shows the state, and makes news of any change in it that Python must act on. */
void qp_publish(struct qp *qp)
{
    update_pause(qp);
    const bool at_rest = !qp->unsent.iov_len && !qp->out.active;
    const bool has_work = qp->internal.head || qp->waiting.head || qp->outstanding.head;
    const unsigned state =
        flag(qp->halt.check, HALTED) | flag(qp->heard, HEARD) | flag(qp->sent.fpdus, SPOKEN) |
        flag(at_rest, AT_REST) | flag(at_rest && !has_work && !qp->owed, IDLE) |
        flag(qp->holding, HOLDING) | flag(qp_is_reading(qp), READING) |
        flag(has_output(qp), WRITING) | flag(qp->paused, PAUSED) | flag(qp->starved, STARVED) |
        flag(qp->eof, AT_EOF) | flag(qp->failure, FAILED) | flag(qp->served, SERVED) |
        flag(qp->told, TOLD) | flag(qp->returned.head, RETURNED) |
        flag(qp->stopped, STOPPED) | flag(qp->pace == BEFORE_SEND, WANTS_RECEIVE);
    unsigned watched = HALTED | READING | PAUSED | STARVED | AT_EOF | FAILED | SERVED | WANTS_RECEIVE;
    if (qp->refusing) /* it is closing */
        watched |= IDLE | WRITING;
    if (!qp->served)
        watched |= WRITING;
    const unsigned changed = state ^ qp->state;
    if (changed)
        qp->state = state;
    if (changed & watched)
        qp->news |= OF_STATE;
    if (changed & HEARD)
        qp->news |= OF_FIRST_FPDU;
    if (changed & state & RETURNED)
        qp->news |= OF_WORK;
}

/* Wakes a caller whose sleep is out of date. If there is none, and the holder of the lock is not
 * about to attend to the news itself, it `reports` that to Python. */
void qp_unlock(struct qp *qp, bool reports)
{
    qp_publish(qp);
    thread_watch(qp);
    if (qp->sleeping && (qp->news || qp_events(qp) & ~qp->polled))
        eventfd_write(qp->wake_fd, 1);
    else if (reports && qp->news)
        thread_report(qp);
    pthread_mutex_unlock(&qp->lock);
}

/* Stops for Python. Returns false, as a check that has failed does. */
bool qp_halt(struct qp *qp, const char *check, uint64_t found, uint64_t due)
{
    if (!qp->halt.check)
        qp->halt = (struct halt){.check = check, .found = found, .due = due};
    return false;
}

bool qp_out_of_memory(struct qp *qp)
{
    const bool can_terminate = true;
    return qp_halt(qp, "MEMORY", can_terminate, 0);
}

void qp_flush(struct qp *qp, unsigned error)
{
    qp->refusing = error;
    finish_all(qp, &qp->outstanding, error);
    finish_all(qp, &qp->waiting, error);
    finish_all(qp, &qp->internal, error);
    flush_arriving(qp, error);
    if (qp->halt.check && !strcmp(qp->halt.check, "END"))
        qp->halt.check = NULL;
}

static void forget_transfers(struct qp *qp)
{
    while (qp->owed)
        end_response(qp);
    region_drop(qp->writing);
    qp->writing = NULL;
    qp->out = (struct outbound){0};
}

void qp_stop(struct qp *qp, unsigned error, const uint8_t *terminate, size_t size)
{
    if (qp->stopped && terminate)
        return;
    qp->stopped = true;
    qp_resume(qp);
    finish_all(qp, &qp->framed, error);
    if (qp->out.work)
        finish(qp, qp->out.work, error);
    forget_transfers(qp);
    qp_flush(qp, error);
    if (terminate) {
        qp->holding = false;
        begin_message(qp, TERMINATE, terminate, size);
    } else {
        qp->unsent.iov_len = 0;
    }
}

/* Frees all that it has, and reports nothing, since nobody is left to see it. */
void qp_free(struct qp *qp)
{
    if (qp->out.work)
        list_push(&qp->framed, qp->out.work);
    struct list *lists[] = {&qp->internal, &qp->waiting, &qp->framed, &qp->outstanding};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        for (struct work *work; (work = list_pop(lists[index]));)
            if (work->owner != POSTER)
                work_free(work);
    for (struct work *work; (work = qp->first_posted); work_free(work))
        qp->first_posted = work->next_posted;
    list_free(&qp->returned);
    list_free(&qp->unread);
    work_free(qp->arriving);
    forget_transfers(qp);
    free(qp->unparsed.iov_base);
    free(qp->unsent.iov_base);
    if (qp->budget)
        qp->budget->held -= qp->charged;
}
