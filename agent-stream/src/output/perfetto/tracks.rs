//! Finds the track for an event, and declares it the first time.

use std::collections::VecDeque;

use foldhash::HashMap;
use tripline_common::record::COMM_LEN;

use super::proto::{ProtoMessage, packet, track};
use crate::model::record::Record;

#[derive(Default)]
pub struct Tracks {
    declared: u64,
    processes: HashMap<u32, u64>,
    /// Each thread's track and the name last declared for it, by pid and tid.
    threads: HashMap<(u32, u32), (u64, [u8; COMM_LEN])>,
    idle: HashMap<u32, u64>,
    /// The track of each watched value, by pid and event.
    counters: HashMap<(u32, u16), u64>,
    /// For each parent, its lanes' tracks and when their last slices ended, earliest first.
    lanes: HashMap<Option<u64>, VecDeque<(u64, u64)>>,
}

fn describe(out: &mut ProtoMessage, uuid: u64, write: impl FnOnce(&mut ProtoMessage)) -> u64 {
    out.packet(|packet| {
        packet.nested(packet::TRACK_DESCRIPTOR, |descriptor| {
            descriptor.number(track::UUID, uuid);
            write(descriptor);
        });
    });
    uuid
}

fn next(declared: &mut u64) -> u64 {
    *declared += 1;
    *declared
}

impl Tracks {
    /// Each CPU's idle task has a track of its own, though they share the tid 0.
    pub fn thread(&mut self, out: &mut ProtoMessage, record: &Record) -> u64 {
        let header = &record.header;
        if header.tid == 0 {
            return *self.idle.entry(header.cpu).or_insert_with(|| {
                describe(out, next(&mut self.declared), |descriptor| {
                    descriptor.text(track::NAME, &format!("idle on CPU {}", header.cpu));
                })
            });
        }
        let uuid = match self.threads.get(&(header.pid, header.tid)) {
            Some((uuid, name)) if *name == record.padded_comm() => return *uuid,
            Some((uuid, _)) => *uuid,
            None => next(&mut self.declared),
        };
        self.threads.insert((header.pid, header.tid), (uuid, record.padded_comm()));
        if header.pid == header.tid || !self.processes.contains_key(&header.pid) {
            self.declare_process(out, record);
        }
        describe(out, uuid, |descriptor| {
            descriptor.nested(track::THREAD, |thread| {
                thread.number(track::PID, header.pid as i32 as u64);
                thread.number(track::TID, header.tid.into());
                thread.escaped(track::THREAD_NAME, record.comm());
            });
        })
    }

    fn declare_process(&mut self, out: &mut ProtoMessage, record: &Record) {
        let pid = record.header.pid;
        let uuid = *self.processes.entry(pid).or_insert_with(|| next(&mut self.declared));
        describe(out, uuid, |descriptor| {
            descriptor.nested(track::PROCESS, |process| {
                process.number(track::PID, pid as i32 as u64);
                process.escaped(track::PROCESS_NAME, record.comm());
            });
        });
    }

    /// Each process has its own value of a user variable. `pid` is 0 for a kernel variable.
    pub fn counter(&mut self, out: &mut ProtoMessage, pid: u32, event: u16, name: &str) -> u64 {
        *self.counters.entry((pid, event)).or_insert_with(|| {
            describe(out, next(&mut self.declared), |descriptor| {
                descriptor.text(track::NAME, name);
                self.processes
                    .get(&pid)
                    .inspect(|&&process| descriptor.number(track::PARENT, process));
                descriptor.nested(track::COUNTER, |_| {});
            })
        })
    }

    /// A track that is free from `start` on. Slices on one track must nest, and ours need not;
    /// the viewer shows siblings of one name as a single track. Slices come in order of `end`.
    pub fn lane(
        &mut self,
        out: &mut ProtoMessage,
        parent: Option<u64>,
        name: &str,
        (start, end): (u64, u64),
    ) -> u64 {
        let lanes = self.lanes.entry(parent).or_default();
        let uuid = match lanes.pop_front_if(|(_, ended)| *ended < start) {
            Some((uuid, _)) => uuid,
            None => describe(out, next(&mut self.declared), |descriptor| {
                descriptor.text(track::NAME, name);
                parent.inspect(|&parent| descriptor.number(track::PARENT, parent));
            }),
        };
        lanes.push_back((uuid, end));
        uuid
    }
}
