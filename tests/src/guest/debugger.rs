//! Does to a guest what it cannot do to itself. It asks through its console, and the host acts
//! through QEMU's GDB stub.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};

pub(super) const REQUEST: &str = "guest debugger ";
const STALL: Duration = Duration::from_millis(200);

/// In a guest: freezes the next CPU to call a kernel function, `steps` instructions later, for
/// 200 ms. The others run on, as under a busy hypervisor.
pub fn stall_cpu(function: &str, steps: u32) {
    ask("stall", function, &steps.to_string());
}

/// In a guest: overwrites the start of a kernel function with this code.
pub fn patch_kernel(function: &str, code: &[u8]) {
    ask("patch", function, &String::from_iter(code.iter().map(|byte| format!("{byte:02x}"))));
}

fn ask(action: &str, function: &str, argument: &str) {
    let symbols = fs::read_to_string("/proc/kallsyms").expect("the guest has kallsyms");
    let symbol = symbols.lines().find(|line| line.split(' ').nth(2) == Some(function));
    let (address, _) = symbol.and_then(|line| line.split_once(' ')).expect("the function exists");
    let console = File::options().read(true).write(true).open("/dev/console");
    let mut console = console.expect("the guest has a console");
    let request = format!("\n{REQUEST}{action} {address} {argument}\n");
    console.write_all(request.as_bytes()).expect("the console is writable");
    BufReader::new(console).read_line(&mut String::new()).expect("the host answers");
}

/// On the host: carries out what followed [`REQUEST`].
pub(super) fn serve(request: &str, socket: &Path, cpus: u32) -> Result<()> {
    let mut stub = Stub(BufReader::new(UnixStream::connect(socket)?));
    // Connecting stops the guest, which the stub announces.
    stub.receive()?;
    match request.split(' ').collect::<Vec<_>>()[..] {
        ["stall", address, steps] => stall(&mut stub, address, steps.parse()?, cpus)?,
        ["patch", address, code] => patch(&mut stub, address, code, cpus)?,
        _ => bail!("a garbled request"),
    }
    stub.ask("D").map(drop)
}

/// Only a CPU that is in the kernel, such as an idle one, can reach its code.
fn patch(stub: &mut Stub, address: &str, code: &str, cpus: u32) -> Result<()> {
    for cpu in 1..=cpus {
        stub.ask(&format!("Hg{cpu:x}"))?;
        if stub.ask(&format!("M{address},{:x}:{code}", code.len() / 2))? == "OK" {
            return Ok(());
        }
    }
    bail!("no CPU can write to {address}")
}

fn stall(stub: &mut Stub, address: &str, steps: u32, cpus: u32) -> Result<()> {
    stub.ask(&format!("Z1,{address},1"))?;
    let stop = stub.ask("c")?;
    let (_, thread) = stop.split_once("thread:").context("the guest did not stop")?;
    let stalled = u32::from_str_radix(thread.trim_end_matches(';'), 16)?;
    stub.ask(&format!("z1,{address},1"))?;
    for _ in 0..steps {
        stub.ask(&format!("vCont;s:{stalled:x}"))?;
    }
    let others = (1..=cpus).filter(|&cpu| cpu != stalled).map(|cpu| format!(";c:{cpu:x}"));
    stub.send(&format!("vCont{}", others.collect::<String>()))?;
    sleep(STALL);
    stub.0.get_mut().write_all(b"\x03")?;
    stub.receive().map(drop)
}

/// GDB's remote protocol: `$BODY#CHECKSUM`.
struct Stub(BufReader<UnixStream>);

impl Stub {
    fn ask(&mut self, body: &str) -> Result<String> {
        self.send(body)?;
        self.receive()
    }

    fn send(&mut self, body: &str) -> Result<()> {
        let checksum = body.bytes().fold(0, u8::wrapping_add);
        Ok(self.0.get_mut().write_all(format!("${body}#{checksum:02x}").as_bytes())?)
    }

    fn receive(&mut self) -> Result<String> {
        self.0.skip_until(b'$')?;
        let mut body = Vec::new();
        self.0.read_until(b'#', &mut body)?;
        body.pop().context("QEMU has gone")?;
        self.0.get_mut().write_all(b"+")?;
        Ok(String::from_utf8(body)?)
    }
}
