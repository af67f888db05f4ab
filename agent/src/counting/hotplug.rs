//! When to look for CPUs on which counting must resume.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::host::hotplug::Arrivals;
use crate::model::scope::Scope;
use crate::session::ending::or_never;
use crate::sys::readiness::readable;

pub struct Lookout {
    /// A task's counters need none.
    arrivals: Option<Arrivals>,
    every: Duration,
    due: Instant,
}

impl Lookout {
    pub fn new(scope: &Scope, every: Duration) -> Self {
        let arrivals = scope.is_per_cpu().then(Arrivals::listen);
        Self { arrivals, every, due: Instant::now() + every }
    }

    /// Waits until a CPU may have come online.
    pub async fn next(&mut self) {
        let Some(arrivals) = &self.arrivals else { return std::future::pending().await };
        let announced = async {
            while !arrivals.take() {
                or_never(arrivals.socket.as_ref().map(readable)).await;
            }
        };
        let _ = timeout_at(self.due, announced).await;
        self.due = Instant::now() + self.every;
    }
}
