/*
 * The protocol of docs/ordering.md for one CPU, for the spin model checker. The watermark is the
 * least of the CPUs' own, so one stands for all.
 *
 * It asserts that no record arrives below the proved time, that each arrives exactly once, and that
 * the reader never sleeps on an undelivered one. The writers interleave freely, which covers
 * interrupts, NMIs and preemption, and their stores wait in the CPU's store buffer.
 *
 * By default memory is x86's: a length is stored after the records, and an atomic add empties the
 * buffer.
 * With ARM64 stores drain in any order, an atomic add orders nothing, and a writer's later reads may
 * run ahead of its add until an interrupt discards them.
 *
 * With SLEEP the doorbell is modelled too, and one writer fewer keeps the search short.
 *
 * MAY_LOSE lets the search go past an undelivered record, to what else a broken rule causes.
 *
 * Each other option breaks one rule; tests/e2e/model_on_host.rs expects those to fail.
 */

#ifdef SLEEP
#define WRITERS 2
#else
#define WRITERS 3
#endif
#define BATCH 2 /* The record that makes a batch this long sends it. */
#define NONE 255

/* The words that writers store to. A record is its writer's number. */
#define LEN 0
#define NEWS 1
#define ARMED 2
#define HEAD 3
#define SLOT 4 /* The batch's one stored record. */
#define WORDS 5
byte memory[WORDS];
byte depth;

/* The store buffer: the newest value of each word that memory has yet to see. */
byte buffer[WORDS] = NONE;

typedef Message { byte first; byte last; bool proof }
Message ring[WRITERS];
byte sent, tail;
bool doorbell;

byte started, finished, clock, proved;
byte stamp[WRITERS];
bool delivered[WRITERS];
/* A writer is reading ahead of its add. An interrupt would discard those reads, which is the same
 * as not making them, so no interrupt, and no other writer, comes meanwhile. */
bool ahead;
hidden byte i, proof_time;

/* The writers' CPU */

#define store(word, value) buffer[word] = (value)
#define load(word) (WAITING(word) -> buffer[word] : memory[word])
#define WAITING(word) (buffer[word] != NONE)

inline drain(word) {
    memory[word] = load(word); buffer[word] = NONE
}

inline drain_all() {
    drain(LEN); drain(NEWS); drain(ARMED); drain(HEAD); drain(SLOT)
}

inline atomic_add(amount) {
#ifndef ARM64
    drain_all();
#endif
    depth = depth + amount
}

inline read_clock() {
    clock++; stamp[_pid] = clock
}

inline send(older, with_proof) {
    ring[sent].first = older; ring[sent].last = _pid; ring[sent].proof = with_proof;
    sent++;
    store(HEAD, sent)
}

/* agent-ebpf/src/writer.rs */
active [WRITERS] proctype writer() provided (!ahead || started == _pid) {
    bool owner;
    byte length, seen;

    /* They are all alike, so they may as well start in order. */
    started == _pid;
#ifdef CLOCK_BEFORE_RAISE
    d_step { read_clock() }
#endif
#ifdef ARM64
    if
    :: d_step {
        read_clock();
        ahead = true;
#ifdef NO_ADDRESS_DEPENDENCY
        length = load(LEN)
#endif
    }
    :: skip
    fi;
#endif
    d_step { started++; atomic_add(1); seen = ahead; ahead = false }
    owner = depth == 1;
    d_step {
#ifdef NO_ADDRESS_DEPENDENCY
        if :: seen :: else -> length = load(LEN) fi;
#else
        if :: owner -> length = load(LEN) :: else fi;
#endif
        skip
    }
#ifndef CLOCK_BEFORE_RAISE
    d_step { if :: seen -> seen = 0 :: else -> read_clock() fi }
#endif

    if
    :: owner && length + 1 < BATCH ->
        d_step { store(SLOT, _pid); store(LEN, length + 1) }
    :: owner && length + 1 == BATCH ->
#ifndef PROOF_DESPITE_OTHER_WRITERS
        owner = depth == 1;
#endif
        d_step { seen = load(SLOT); send(seen, owner); seen = 0 }
        d_step { store(LEN, 0) }
    :: !owner ->
        d_step { send(NONE, false) }
    fi;

#ifdef SLEEP
    d_step { store(NEWS, 1); seen = load(ARMED) }
    d_step { if :: seen -> store(ARMED, 0); doorbell = true; seen = 0 :: else fi }
#endif
    d_step { atomic_add(-1); finished++; owner = 0; length = 0 }
}

active proctype store_buffer() {
end:
    do
    :: d_step { WAITING(NEWS) -> drain(NEWS) }
    :: d_step { WAITING(ARMED) -> drain(ARMED) }
    :: d_step { WAITING(HEAD) -> drain(HEAD) }
    :: d_step { WAITING(SLOT) -> drain(SLOT) }
#ifdef ARM64
    :: d_step { WAITING(LEN) -> drain(LEN) }
#else
    :: d_step { WAITING(LEN) -> drain(HEAD); drain(SLOT); drain(LEN) }
#endif
    od
}

/* The reader, whose accesses are all sequentially consistent */

inline interrupt_cpu() {
#if defined(ARM64) && !defined(NO_INTERRUPT)
    d_step { !ahead -> drain_all() }
#else
    skip
#endif
}

inline deliver(record) {
    if
    :: record != NONE ->
        assert(!delivered[record]);
        assert(stamp[record] >= proved);
        delivered[record] = true;
        stamp[record] = 0
    :: else
    fi
}

inline prove(time) {
    proved = (time > proved -> time : proved)
}

inline read_ring(until) {
    do
    :: tail < until ->
        proof_time = (ring[tail].proof -> stamp[ring[tail].last] : 0);
        deliver(ring[tail].first); deliver(ring[tail].last);
        prove(proof_time);
        ring[tail].first = 0; ring[tail].last = 0; ring[tail].proof = 0;
        tail++
    :: else -> break
    od; skip
}

inline check_idle() {
#if defined(ARM64) && !defined(IDLE_SHORTCUT)
    ok = false
#elif defined(NO_DEPTH_CHECK)
    ok = memory[LEN] == 0
#elif defined(LENGTH_BEFORE_DEPTH)
    ok = memory[LEN] == 0; ok = ok && depth == 0
#else
    ok = depth == 0; ok = ok && memory[LEN] == 0
#endif
}

inline claim() {
    d_step { ok = depth == 0; depth = depth + ok }
#ifdef ARM64
    if
    :: ok ->
#if defined(NO_SECOND_LOOK)
        interrupt_cpu();
#elif defined(SECOND_LOOK_FROM_AFAR)
        interrupt_cpu(); ok = depth == 1;
#else
        atomic { interrupt_cpu(); ok = depth == 1 }
#endif
        depth = depth - !ok
    :: else
    fi
#endif
}

/* agent/src/capture/collector/cpu.rs and round.rs */
active proctype reader() {
    bool ok, lively;
    byte now, older, copied;

    do
    ::
#ifndef NO_FENCE_AFTER_CLOCK
        now = clock + 1;
#endif
#ifdef SLEEP
        d_step { lively = memory[NEWS]; memory[NEWS] = 0 }
#else
        /* A round that starts after the writers have finished is the last. */
        lively = finished < WRITERS;
#endif
        check_idle();
#ifdef NO_FENCE_AFTER_CLOCK
        now = clock + 1;
#endif
        if
        :: ok -> d_step { read_ring(memory[HEAD]); prove(now) }
        :: else ->
            claim();
            if
            :: ok ->
                older = memory[HEAD];
                copied = (memory[LEN] -> memory[SLOT] : NONE);
                memory[LEN] = 0;
                depth--;
#ifdef HEAD_AFTER_RELEASE
                older = memory[HEAD];
#endif
                d_step { read_ring(older); deliver(copied); prove(now); older = 0; copied = 0 }
            :: else -> d_step { read_ring(memory[HEAD]); lively = true }
            fi
        fi;
        d_step { now = 0; ok = false }

        if
        :: lively
#ifndef SLEEP
        :: else -> break
#else
        :: else ->
            memory[ARMED] = 1;
            interrupt_cpu();
#ifdef NEWS_BEFORE_DEPTH
            ok = memory[NEWS] == 0; ok = ok && depth == 0;
#else
            ok = depth == 0; ok = ok && memory[NEWS] == 0;
#endif
            if
            :: !ok || doorbell
            /* Nothing else can move: the writers are done, and the reader sleeps for ever. */
            :: timeout -> break
            fi;
            memory[ARMED] = 0;
            d_step { doorbell = false; ok = false }
#endif
        fi
    od;
#ifndef MAY_LOSE
    atomic { for (i : 0 .. WRITERS - 1) { assert(delivered[i]) }; skip }
#else
    skip
#endif
}
