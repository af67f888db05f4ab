//! A little of many things, so that tracepoints fire all over the kernel.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::process::{Signal, getpid, kill_process};

pub fn run() -> Result<()> {
    rustix::thread::set_name(c"assorted")?;
    files()?;
    sockets()?;
    // Large enough for a mapping of its own.
    std::hint::black_box(vec![1u8; 1 << 20]);
    kill_process(getpid(), Signal::WINCH)?;
    std::thread::spawn(|| std::thread::sleep(Duration::from_millis(2)))
        .join()
        .expect("it only sleeps");
    Command::new(std::env::current_exe()?).arg("--help").output()?;
    Ok(())
}

fn files() -> Result<()> {
    let mut file = tempfile::tempfile()?;
    file.write_all(&[0; 8192])?;
    flock(&file, FlockOperation::LockExclusive)?;
    Ok(fcntl_lock(&file, FlockOperation::LockShared)?)
}

fn sockets() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut client = TcpStream::connect(listener.local_addr()?)?;
    let (mut server, _) = listener.accept()?;
    client.write_all(b"ping")?;
    server.read_exact(&mut [0; 4])?;

    let datagrams = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    datagrams.send_to(b"never read", datagrams.local_addr()?)?;
    Ok(())
}
