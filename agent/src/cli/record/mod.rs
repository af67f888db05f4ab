//! `tripline record`: a capture, into a recording.

mod destination;
mod flight;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use tripline_stream::loss::Summary;
use tripline_stream::model::stream::{Block, Sink};
use tripline_stream::recording::{Timer, Writer};
use tripline_stream::spans;

use self::destination::Destination;
use self::flight::FlightSetup;
use super::capturing::{Delivery, Waiting};
use super::{capturing, output_file};
use crate::host::process::launch::Inherited;
use crate::options::{AnalysisArgs, CaptureArgs, FlightArgs};

/// Nobody reads the events live, so they may gather for a while.
const PACE: Duration = Duration::from_millis(50);

const EXAMPLES: &str = "\
Examples:
  tripline record -o app.tl -g -e 'syscalls:*' -e sched:sched_switch -- ./app
  tripline record -o disk.tl -e 'block:*' -d 10s
  tripline record -o before.tl --last 5s -p 4211 -e mem:balance:w --trigger 'new < 0' -e 'syscalls:*'
  tripline record -o crash.tl --last 2s --trigger-on-crash -e 'syscalls:*' -- ./app";

/// Capture events into a recording, or keep the last seconds until something happens
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    pub capture: CaptureArgs,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    flight: FlightArgs,
    /// Record what `tripline report --span SPAN` needs: sched:runqueue, 'syscalls:*'
    #[arg(long, help_heading = "Analysis")]
    span: Vec<spans::Spec>,
}

pub fn run(args: Args, inherited: &Inherited) -> Result<ExitCode> {
    let Args { destination, mut capture, waiting, flight, span } = args;
    let analysis = AnalysisArgs { span, ..AnalysisArgs::default() };
    analysis.add_span_events(&mut capture.events)?;
    capture.events.are_recorded = true;
    let flight = FlightSetup::new(&flight, &mut capture, &destination)?;
    capture.events.has_flight_recorder = flight.is_some();
    let (takes_stdout, takes_signal) =
        (destination.is_stdout(), flight.as_ref().map(|_| Signal::USR1));
    let delivery = Delivery { takes_stdout, takes_signal, pace: PACE, waiting };
    if let Some(flight) = flight {
        return capturing::run(&capture, inherited, delivery, |catalog, stopper| {
            analysis.pairing(catalog, false)?;
            Ok((flight.sink(catalog, stopper)?, None))
        });
    }
    let (mut output, name) = (destination.open(1, &capture.scope.command)?, destination.name(1));
    capturing::run(&capture, inherited, delivery, |catalog, _| {
        analysis.pairing(catalog, false)?;
        let writer = Writer::new(catalog, output.writer()?).and_then(Timer::new);
        let writer = writer.with_context(|| format!("cannot write {name}"))?;
        log::info!("recording to {name}");
        Ok((Box::new(ReportingWriter { writer, name }), Some(output)))
    })
}

/// Says at the end what was recorded.
struct ReportingWriter {
    writer: Timer<Writer<output_file::OutputWriter>>,
    name: String,
}

impl Sink for ReportingWriter {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.writer.write(block)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.writer.finish(summary)?;
        log::info!("wrote {} to {}", events(summary), self.name);
        Ok(())
    }
}

fn events(summary: &Summary) -> String {
    match summary.events.iter().map(|counts| counts.emitted).sum::<u64>() {
        1 => "1 event".into(),
        count => format!("{count} events"),
    }
}
