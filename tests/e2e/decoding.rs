//! Values, as the kernel means them.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;

use tripline_tests::{Run, perf, tripline, tripline_path};

const TRACEPOINTS: &str = "\
    sched:sched_switch,sched:sched_waking,sched:sched_wakeup_new,sched:sched_process_fork,\
    sched:sched_process_exec,sched:sched_process_exit,sched:sched_process_wait,\
    sched:sched_stat_runtime,task:task_newtask,task:task_rename,signal:signal_generate,\
    kmem:kmalloc,kmem:kfree,kmem:kmem_cache_alloc,kmem:kmem_cache_free,kmem:rss_stat,\
    mmap:vm_unmapped_area,mmap:exit_mmap,mmap_lock:mmap_lock_start_locking,\
    mmap_lock:mmap_lock_released,filelock:flock_lock_inode,filelock:posix_lock_inode,\
    filelock:locks_get_lock_context,filelock:locks_remove_posix,filelock:fcntl_setlk,\
    timer:timer_init,timer:timer_cancel,irq:softirq_raise,irq:softirq_entry,\
    irq:softirq_exit,sock:inet_sock_set_state,tcp:tcp_probe,tcp:tcp_destroy_sock,\
    tcp:tcp_rcv_space_adjust,net:net_dev_queue,net:net_dev_start_xmit,net:net_dev_xmit,\
    net:netif_rx,net:netif_receive_skb,skb:kfree_skb,skb:consume_skb,\
    skb:skb_copy_datagram_iovec,fib:fib_table_lookup,napi:napi_poll,rcu:rcu_utilization,\
    raw_syscalls:sys_enter,raw_syscalls:sys_exit";

/// An event's name and what follows it, in single spaces.
type Line = (String, String);

/// What `perf script` and Tripline each say of one run. Tripline has more: the run's first moments,
/// before it takes its name, and its last, after perf's events have been closed.
fn beside_perf(events: &str) -> [Vec<Line>; 2] {
    let directory = tempfile::tempdir().unwrap();
    let (data, agent) = (directory.path().join("perf.data"), tripline_path());
    let (data, agent) = (data.display(), agent.display());
    // What an interrupt does to a stranger is outside Tripline's scope.
    let (acts, others): (Vec<_>, Vec<_>) = events
        .split(',')
        .partition(|event| ["sched:sched_waking", "signal:signal_generate"].contains(event));
    let in_task = String::from_iter(
        acts.iter().map(|event| format!(" -e {event} --filter '!(common_flags & 24)'")),
    );
    let record =
        format!("record -q -B -N --no-bpf-event -m 16M -o {data} -e {}{in_task}", others.join(","));
    let both = format!("{record} -- {agent} trace -e {events} -- workload assorted");
    let ours = perf(&both).run().success().stdout;
    let theirs =
        perf(&format!("script -i {data} --comms assorted -F event,trace")).run().success().stdout;

    // perf does not say which hits were in an interrupt.
    let ours = ours.replace(" [in softirq]", "").replace(" [in hardirq]", "");
    let line = |text: &str| {
        let mut words = text.split_whitespace();
        Some((words.next()?.trim_end_matches(':').to_owned(), Vec::from_iter(words).join(" ")))
    };
    let after_task = ours.lines().filter_map(|text| text.split_once('/')?.1.split_once(' '));
    [theirs.lines().filter_map(line).collect(), after_task.filter_map(|(_, it)| line(it)).collect()]
}

/// perf prints with the C library, which writes a zero differently from the kernel.
fn with_plain_zeros((event, text): Line) -> Line {
    let words =
        text.split(' ').map(|word| match word.strip_suffix("0x0").or(word.strip_suffix("(nil)")) {
            Some(label) if !label.ends_with(|it: char| it == '+' || it.is_alphanumeric()) => {
                format!("{label}0")
            }
            _ => word.to_owned(),
        });
    (event, Vec::from_iter(words).join(" "))
}

#[test]
fn text_on_host_is_what_perf_script_prints() {
    let [theirs, ours] = beside_perf(TRACEPOINTS)
        .map(|lines| BTreeSet::from_iter(lines.into_iter().map(with_plain_zeros)));
    let differing = BTreeMap::from_iter(theirs.difference(&ours).map(|(event, text)| {
        (event, (text, ours.difference(&theirs).filter(|it| it.0 == *event).last()))
    }));
    assert!(differing.is_empty(), "{differing:#?}");

    let events = BTreeSet::from_iter(theirs.iter().map(|(event, _)| event));
    let systems = BTreeSet::from_iter(events.iter().map(|it| it.split(':').next()));
    assert!(events.len() >= 40 && systems.len() >= 10, "only these fired: {events:?}");
}

#[test]
fn system_calls_on_host_have_the_names_that_the_kernel_gives_them() {
    let names = |lines: Vec<Line>| BTreeSet::from_iter(lines.into_iter().map(|(event, _)| event));
    let [theirs, ours] = beside_perf("syscalls:sys_enter_*").map(names);
    assert!(theirs.len() >= 20 && theirs.is_subset(&ours), "{ours:?}\n{theirs:?}");
}

#[test]
fn names_stand_beside_numbers() {
    let events = "sock:inet_sock_set_state,sched:sched_switch,kmem:kmalloc,timer:hrtimer_start";
    let stream =
        tripline(&format!("trace --format json -e {events} -- workload assorted")).run().trace();
    let named = |event, field: &str, name: &str| {
        let has_name = |it: &&serde_json::Value| {
            it["names"][field].as_str().is_some_and(|it| it.contains(name))
        };
        let found = stream.events(event).into_iter().find(has_name);
        found.unwrap_or_else(|| panic!("no {event} has the {field} {name}"))["fields"][field]
            .clone()
    };
    assert_eq!(named("sock:inet_sock_set_state", "newstate", "TCP_ESTABLISHED"), 1);
    assert_eq!(
        named("sock:inet_sock_set_state", "saddr", "127.0.0.1"),
        serde_json::json!([127, 0, 0, 1])
    );
    assert_eq!(named("sched:sched_switch", "prev_state", "S"), 1);
    // This format leaves its constants to BTF.
    named("timer:hrtimer_start", "mode", "REL");
    assert!(named("kmem:kmalloc", "gfp_flags", "GFP_KERNEL").is_u64());
    assert!(named("kmem:kmalloc", "call_site", "+0x").is_u64());
}

#[test]
fn an_output_file_is_private_and_has_no_colour() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out");
    let line = format!(
        "trace -e syscalls:sys_enter_lseek -o {} -- workload lseek --count 2",
        path.display()
    );
    assert_eq!(tripline(&line).run().success().stdout, "");
    let text = std::fs::read_to_string(&path).unwrap();
    assert!(text.contains("syscalls:sys_enter_lseek fd=1000 offset=1 whence=0\n"), "{text}");
    assert!(!text.contains('\x1b'));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
