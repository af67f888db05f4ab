//! The formats in the running kernel's tracefs.

use tripline::host::kernel::btf::KernelTypes;
use tripline::host::kernel::tracefs::Tracefs;
use tripline::plan::resolve::tracepoint::{ResolvedTracepoint, define_constants, read, resolve};
use tripline_common::lookup::form;
use tripline_stream::decode::print::Print;
use tripline_stream::decode::{c_type, format};
use tripline_stream::model::catalog::{Place, Type};

fn one(system: &str, name: &str) -> ResolvedTracepoint {
    read(&Tracefs::find().unwrap(), system, name).unwrap().unwrap()
}

fn layout(resolved: &ResolvedTracepoint) -> Vec<(&str, Place, Type)> {
    resolved.event.fields.iter().map(|it| (&*it.name, it.place, it.ty.clone())).collect()
}

#[test]
fn every_tracepoint_of_the_kernel_resolves() {
    let tracefs = Tracefs::find().unwrap();
    let listed = tracefs.read("available_events").unwrap().unwrap();
    let mut listed: Vec<_> = listed.lines().collect();
    listed.sort_unstable();
    let resolved = resolve(&tracefs, "*", "*").unwrap();
    let mut names: Vec<_> = resolved.iter().map(|it| it.event.name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(names, listed);
}

#[test]
fn every_system_call_argument_has_a_known_type() {
    for call in resolve(&Tracefs::find().unwrap(), "syscalls", "*").unwrap() {
        let text = &call.event.kind.tracepoint().unwrap().format;
        for argument in format::parse(text).unwrap().fields {
            assert!(c_type::integer(argument.c_type).is_some(), "{argument:?}");
        }
    }
}

#[test]
fn arguments_have_their_c_types() {
    let openat = one("syscalls", "sys_enter_openat");
    let int = |signed| Type::Int { signed };
    let expected = [
        ("dfd", Place::Fixed { offset: 0, size: 4 }, int(true)),
        ("filename", Place::Text { index: 1 }, Type::Text),
        ("flags", Place::Fixed { offset: 16, size: 4 }, int(true)),
        ("mode", Place::Fixed { offset: 24, size: 2 }, int(false)),
    ];
    assert_eq!((layout(&openat), openat.fixed_len), (expected.into(), 32));
    let result = ("ret", Place::Fixed { offset: 0, size: 8 }, Type::SyscallResult);
    assert_eq!(layout(&one("syscalls", "sys_exit_openat")), [result]);
}

#[test]
fn paths_know_their_directory() {
    let files = |call: &str| -> Vec<_> {
        let files = one("syscalls", &format!("sys_enter_{call}")).syscall.unwrap().files;
        files.iter().map(|it| (it.position(), it.form())).collect()
    };
    assert_eq!(files("renameat2"), [(1, form::PATH_AT), (3, form::PATH_AT)]);
    assert_eq!(files("symlinkat"), [(2, form::PATH_AT)]);
    assert_eq!(files("execveat"), [(1, form::PATH_AT)]);
    assert_eq!(files("inotify_add_watch"), [(1, form::PATH)]);
    assert_eq!(files("splice"), [(0, form::DESCRIPTOR), (2, form::DESCRIPTOR)]);
    assert_eq!(files("listen"), []);
}

#[test]
fn calls_named_after_their_function_have_the_public_number() {
    for (call, number) in [
        ("newfstat", libc::SYS_fstat),
        ("newfstatat", libc::SYS_newfstatat),
        ("newuname", libc::SYS_uname),
        ("umount", libc::SYS_umount2),
    ] {
        let syscall = one("syscalls", &format!("sys_exit_{call}")).syscall.unwrap();
        assert_eq!(i64::from(syscall.number), number, "{call}");
    }
}

#[test]
fn an_unknown_name_suggests_the_nearest() {
    let tracefs = Tracefs::find().unwrap();
    for (system, name, meant) in [
        ("sched", "sched_swich", "sched:sched_switch"),
        ("shed", "sched_switch", "sched:sched_switch"),
        ("syscalls", "openat", "syscalls:sys_enter_openat"),
        ("syscall", "sys_exit_read", "syscalls:sys_exit_read"),
    ] {
        let error = resolve(&tracefs, system, name).unwrap_err().to_string();
        assert!(error.ends_with(&format!("did you mean {meant}?")), "{error}");
    }
}

#[test]
fn nearly_every_format_of_the_kernel_evaluates() {
    let all = resolve(&Tracefs::find().unwrap(), "*", "*").unwrap();
    let events = all.into_iter().map(|it| it.event).filter(|it| !it.name.starts_with("syscalls:"));
    let mut events: Vec<_> = events.collect();
    define_constants(&mut events, &KernelTypes::load().unwrap());
    let plain = events.iter().filter(|it| !Print::of(it).is_some_and(|it| it.is_complete()));
    let plain: Vec<_> = plain.map(|it| &it.name).collect();
    println!("{} of {} evaluate; not {plain:?}", events.len() - plain.len(), events.len());
    assert!(plain.len() * 10 < events.len());
}
