/* The parent and one worker, on memory that reorders. `spin -search signalling.pml` checks it.
 *
 * Memory follows C11's release and acquire. Each cell's values only grow. A process has a view,
 * the oldest value of each cell that it can still read, and a load gives any value from that one to
 * the latest. Only a semaphore, or a process's start or death, passes a view on.
 *
 * Commands step two envs in turn, and both may be in flight, as in a stream. Lock step is one of
 * those schedules. A cell stands for a row together with its ring entry and message. The parent
 * takes its small steps in any order and as often as they are enabled, which covers an exception
 * between any two. The worker may be killed anywhere, and is then replaced.
 *
 * Each of these switches brings a fault in:
 *   PARENT_TRUSTS_COUNTER  Results are read once SERVED has advanced, after any token or none.
 *   WORKER_TRUSTS_COUNTER  A command is read once SENT has advanced, after any token.
 *   POSTS_AGAIN            A send that is repeated after an exception posts another token.
 *   LOSES_TOKEN            An exception comes between taking a token and counting it.
 * IN_ORDER takes the reordering out.
 */

#define COMMANDS 3
#define CELLS 6
#define ACTION(n) ((n) % 2)
#define RESULT(n) (2 + (n) % 2)
#define SENT 4
#define SERVED 5
#define COUNTED (announced == posted)

typedef View { byte at[CELLS] };
typedef Semaphore { byte tokens; View view };

View latest, parents, workers;
Semaphore go, done;
byte announced, posted;  /* The false token of the parent's own alarm. */
bool killed, dead, finished;
hidden byte cell;

inline merge(into, from) {
    for (cell : 0 .. CELLS - 1) {
        into.at[cell] = (from.at[cell] > into.at[cell] -> from.at[cell] : into.at[cell])
    }
    skip
}

inline store(own, where, what) { d_step { latest.at[where] = what; own.at[where] = what } }

inline load(own, where) {
    atomic {
        do
        :: own.at[where] < latest.at[where] -> own.at[where]++
#ifdef IN_ORDER
        :: else -> break
#else
        :: break
#endif
        od
    }
}

inline release(own, semaphore) { d_step { merge(semaphore.view, own); semaphore.tokens++ } }

inline acquire(own, semaphore) {
    d_step { semaphore.tokens > 0; semaphore.tokens--; merge(own, semaphore.view) }
}

inline serve() {
    served++;
    load(workers, ACTION(served));
    assert(workers.at[ACTION(served)] == served);
    store(workers, RESULT(served), 2 * served + replacement);
#ifdef PARENT_TRUSTS_COUNTER
    store(workers, SERVED, served);
#endif
    release(workers, done)
}

/* `served` counts from the first worker's start. A replacement's results differ from the first's. */
proctype worker(byte served; bit replacement) {
    {
        do
        :: acquire(workers, go);
           if
#ifdef WORKER_TRUSTS_COUNTER
           :: load(workers, SENT);
              if
              :: workers.at[SENT] > served -> serve()
              :: else
              fi
#else
           :: serve()
#endif
           fi
        :: finished -> break
        od
    } unless { killed && !replacement -> dead = true }
}

active proctype fate() {
    if
    :: killed = true
    :: skip
    fi
}

active proctype alarm() {
    announced++;
    done.tokens++;
    posted++
}

active proctype parent() {
    byte sent, owed, taken, answered;
    bit replaced, again;
    run worker(0, 0);
    do
    :: sent < COMMANDS && sent < answered + 2 && !owed ->
       sent++;
       store(parents, ACTION(sent), sent);
       store(parents, SENT, sent);
       owed = 1
    :: atomic { owed -> release(parents, go); owed-- }
#ifdef POSTS_AGAIN
    :: atomic { sent && !owed && !again -> release(parents, go); again = 1 }
#endif
    :: atomic { acquire(parents, done); taken++ }
#ifdef LOSES_TOKEN
    :: atomic { done.tokens && !again -> acquire(parents, done); again = 1 }
#endif
#ifdef PARENT_TRUSTS_COUNTER
    :: atomic { parents.at[SERVED] < latest.at[SERVED] -> parents.at[SERVED]++ }
    :: parents.at[SERVED] > answered ->
#else
    :: COUNTED && taken - posted > answered ->
#endif
       answered++;
       load(parents, RESULT(answered));
       assert(parents.at[RESULT(answered)] == 2 * answered + replaced)
    :: d_step {  /* It is reaped, and its last replies have been read. */
           dead && !replaced && !done.tokens && COUNTED && taken - posted <= answered &&
               latest.at[SERVED] <= answered;
           merge(parents, workers);
           merge(workers, parents);
           go.tokens = 0;
           owed = sent - answered;
           replaced = 1
       };
       run worker(answered, 1)
    :: answered == COMMANDS -> finished = true; break
    od
}
