/* For LD_PRELOAD: a timed semaphore wait like the one that CPython makes for itself on macOS.
 * It tries, and sleeps a millisecond longer each time, up to 20. Threads' locks use another call. */
#include <errno.h>
#include <semaphore.h>
#include <time.h>

int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    for (long nap = 0;; nap += nap < 20000000 ? 1000000 : 0) {
        if (sem_trywait(semaphore) == 0) return 0;
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        long left = (deadline->tv_sec - now.tv_sec) * 1000000000 + deadline->tv_nsec - now.tv_nsec;
        if (left <= 0) {
            errno = ETIMEDOUT;
            return -1;
        }
        struct timespec pause = {0, nap < left ? nap : left};
        if (nanosleep(&pause, NULL) != 0) return -1;
    }
}
