//! A wakeup or a signal from an interrupt is nobody's doing.

use tripline_tests::{Run, tripline};

use super::{program, waits};

#[test]
fn a_timer_is_not_blamed_on_the_task_that_it_interrupts() {
    let _hog = waits(&["hog"]);
    let events = "-e sched:sched_waking,signal:signal_generate --with exe";
    let trace = tripline(&format!("trace --format json {events} -- {} alarmed", program("waits")))
        .run()
        .trace();
    let alarms =
        trace.events("signal:signal_generate").into_iter().filter(|it| it["fields"]["sig"] == 14);
    let alarms = Vec::from_iter(alarms);
    let wakeups = trace
        .events("sched:sched_waking")
        .into_iter()
        .filter(|it| it["fields"]["comm"] == "alarmed");
    let wakeups = Vec::from_iter(wakeups);
    assert!(wakeups.iter().all(|wakeup| wakeup["comm"] != "hog"), "{wakeups:?}");
    let from_timers = Vec::from_iter(wakeups.into_iter().filter(|it| it["context"] == "hardirq"));
    assert!(!alarms.is_empty() && from_timers.len() >= 10, "{}", trace.summary());
    for event in alarms.into_iter().chain(from_timers) {
        assert_eq!([&event["context"], &event["comm"]], ["hardirq", "<interrupt>"], "{event}");
        assert!(event["pid"] == 0 && event["exe"].is_null(), "{event}");
    }
}

#[test]
fn a_task_that_signals_is_named() {
    let line = "trace --format json -e signal:signal_generate -- sh -c 'kill -CONT $$'";
    let trace = tripline(line).run().trace();
    let signal = trace.events("signal:signal_generate")[0];
    assert!(signal["comm"] == "sh" && signal["context"].is_null(), "{signal}");
}

#[test]
fn a_loopback_sender_stays_the_cause_of_its_softirq() {
    let trace =
        tripline("trace --format json -e net:netif_receive_skb -- workload assorted").run().trace();
    let packets = trace.events("net:netif_receive_skb");
    assert!(
        !packets.is_empty()
            && packets.iter().all(|it| it["context"] == "softirq" && it["pid"] != 0)
    );
}
