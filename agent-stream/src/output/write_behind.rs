//! Keeps a large output from filling the page cache.
//!
//! A flood is a gigabyte a second. Left alone it evicts what the host had cached, and on a virtual
//! machine each page that was never used before costs a fault in the hypervisor, which makes
//! writing ten times as slow. Pages given back are the next to be used.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZero;
use std::sync::mpsc::{self, SyncSender};

use rustix::fs::{Advice, fadvise};

const STEP: u64 = 16 << 20;
/// The first advice on a page starts its writing, and only a later one can drop it. A longer reach
/// would make one call, and so an exit, wait long for a slow disk.
const REACH: NonZero<u64> = NonZero::new(4 * STEP).unwrap();

pub struct WriteBehind {
    file: File,
    since_step: u64,
    /// Wakes the thread that calls `fadvise`. A slow disk makes it miss steps, and never blocks
    /// writes.
    adviser: Option<SyncSender<()>>,
}

impl WriteBehind {
    pub fn new(file: File) -> Self {
        Self { file, since_step: 0, adviser: None }
    }

    fn start_adviser(&self) -> io::Result<SyncSender<()>> {
        let (file, (sender, steps)) = (self.file.try_clone()?, mpsc::sync_channel(1));
        std::thread::Builder::new().name("tripline-cache".into()).spawn(move || {
            for () in steps {
                // The last step stays, since it is still being written. A pipe has no length.
                let len = file.metadata().map_or(0, |metadata| metadata.len());
                if let Some(start) = len.checked_sub(STEP + REACH.get()) {
                    let _ = fadvise(&file, start, Some(REACH), Advice::DontNeed);
                }
            }
        })?;
        Ok(sender)
    }
}

impl Write for WriteBehind {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.since_step += written as u64;
        if self.since_step >= STEP {
            self.since_step = 0;
            self.adviser = self.adviser.take().or_else(|| self.start_adviser().ok());
            self.adviser.iter().for_each(|adviser| _ = adviser.try_send(()));
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
