//! The runs of `stat`, from opening the counters to printing them.

use std::collections::HashMap;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::Signal;
use tokio::time::{Instant, MissedTickBehavior};
use tripline_stream::decode::escape;

use super::Args;
use crate::cli::exit;
use crate::cli::output_file::{CANNOT_WRITE, Content, Output, Writer};
use crate::diagnose;
use crate::host::cpus;
use crate::host::launch::{Child, Exit, Inherited};
use crate::host::pmu::Pmus;
use crate::perf::abi;
use crate::spec::scope::{Scope, Tasks};
use crate::stat::counters::{Reading, Readings};
use crate::stat::print::Style;
use crate::stat::tally::{Mean, Row, Tally};
use crate::stat::{CounterMonitor, Counting, Survivors, counters, print, tally};
use crate::sys::closer::SlowToClose;
use crate::workload::ending::Ending;
use crate::workload::signals::Signals;
use crate::workload::targets::Targets;

/// How often to look for counters that the kernel has ended. On CPUs most are announced; on tasks
/// a wakeup for each exec would add to the switches that are being counted.
const LOOK_AT_CPUS: Duration = Duration::from_secs(1);
const LOOK_AT_TASKS: Duration = Duration::from_millis(50);

struct Stat<'a> {
    args: &'a Args,
    has_default_events: bool,
    style: Style,
    pmus: Pmus,
    output: Output,
    /// The cause of each refusal so far, by event.
    causes: HashMap<String, String>,
    tally: Tally,
    /// The last run's. While one of a kind is open, the kernel need not patch itself for the next.
    spent_tracepoints: SlowToClose,
    spent_software: Vec<OwnedFd>,
}

struct Run {
    rows: Vec<Row>,
    scope: Scope,
    exit: Option<Exit>,
    was_interrupted: bool,
    /// False once the output's reader has gone.
    is_wanted: bool,
}

pub async fn all(args: &Args, has_default_events: bool, inherited: &Inherited) -> Result<ExitCode> {
    let output = Output::open(args.file(), Content::Report, &args.scope.command)?;
    let (style, signals) = (args.style(), Signals::catch(None)?);
    let mut stat = Stat {
        args,
        has_default_events,
        style,
        pmus: Pmus::host(),
        output,
        causes: HashMap::new(),
        tally: Tally::default(),
        spent_tracepoints: SlowToClose::default(),
        spent_software: Vec::new(),
    };
    let (mut user, mut system, mut code) = (Mean::default(), Mean::default(), 0);
    let last = loop {
        let mut child =
            args.scope.hold(inherited, args.file().is_none() && stat.style != Style::Table)?;
        let run = stat
            .once(&mut child, &signals)
            .await
            .inspect_err(|_| child.iter().for_each(|it| it.signal(Signal::TERM)))?;
        if let Some(exit) = run.exit {
            user.add(exit.user.as_secs_f64());
            system.add(exit.system.as_secs_f64());
            // A later success must not hide a run that failed.
            code = if code == 0 { exit.code() } else { code };
        }
        if run.was_interrupted
            || !run.is_wanted
            || args.interval.is_some()
            || stat.tally.runs() == args.repeat
        {
            break run;
        }
    };
    if args.interval.is_none() && last.is_wanted {
        let Tally { elapsed, .. } = stat.tally;
        let mut text =
            print::lines(&stat.style, &stat.lines(&stat.tally, &last.rows), None, elapsed);
        if stat.style == Style::Table {
            let runs = if args.repeat > 1 {
                format!(" ({} runs)", stat.tally.runs())
            } else {
                String::new()
            };
            let cpu_time = matches!(last.scope.tasks, Tasks::Command(_)).then_some([user, system]);
            let (subject, times) = (subject(args, &last.scope), print::times(elapsed, cpu_time));
            text = format!("\n Performance counter stats for {subject}{runs}:\n\n{text}{times}");
        }
        stat.output
            .writer()?
            .write_all(text.as_bytes())
            .context(CANNOT_WRITE)
            .or_else(exit::report)?;
    }
    Ok(code.into())
}

fn subject(args: &Args, scope: &Scope) -> String {
    let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let subject = match (&scope.tasks, &scope.cpus) {
        (Tasks::Command(_), _) => format!("'{}'", args.scope.command.join(" ".as_ref()).display()),
        (Tasks::Processes(_), _) => format!("process id '{}'", list(&args.scope.pid)),
        (Tasks::Threads(tids), _) => format!("thread id '{}'", list(tids)),
        (Tasks::Cgroup(path), _) => format!("cgroup '{}'", path.display()),
        (Tasks::All, Some(list)) => format!("'CPU(s) {}'", cpus::format_list(list)),
        (Tasks::All, None) => "'system wide'".into(),
    };
    escape::to_text(subject.as_bytes())
}

impl Stat<'_> {
    async fn once(&mut self, child: &mut Option<Child>, signals: &Signals) -> Result<Run> {
        let scope = self.args.scope.scope(child.as_ref());
        let mut counting = Counting::open(&self.args.events, &scope, &self.pmus)?;
        self.settle_failures(&mut counting)?;
        let targets = Targets::named(&self.args.scope.pid, &self.args.scope.tid)?;
        let mut survivors = match self.args.waiting.no_wait {
            true => Ok(Survivors::default()),
            false => Survivors::follow(&scope),
        };
        let mut out = self.output.writer()?;
        let every = if scope.is_per_cpu() { LOOK_AT_CPUS } else { LOOK_AT_TASKS };
        let mut monitor = CounterMonitor::new(&counting, &scope, every);
        let began = Instant::now();
        counting.counters.enable()?;
        if let Some(child) = child
            && let Some(_at_entry) = counting.release(child, &scope, Some(&mut monitor))?
        {
            self.settle_failures(&mut counting).inspect_err(|_| child.signal(Signal::KILL))?;
            counting.counters.enable()?;
        }
        log::debug!("counting");

        let remaining = self.args.scope.duration.map(|it| it.saturating_sub(began.elapsed()));
        let mut ending = Ending::new(signals, child.as_mut(), targets, remaining);
        let counted = async {
            self.output.begin().context(CANNOT_WRITE)?;
            let mut ticks =
                self.args.interval.map(|every| tokio::time::interval_at(began + every, every));
            ticks.iter_mut().for_each(|it| it.set_missed_tick_behavior(MissedTickBehavior::Skip));
            let mut previous = (Readings::new(), Duration::ZERO);
            let mut reached = std::pin::pin!(ending.reached(|| match &mut survivors {
                Ok(survivors) => survivors.find(),
                Err(error) => Err(anyhow::anyhow!("{error:#}")),
            }));
            loop {
                tokio::select! {
                    biased;
                    () = &mut reached => break,
                    () = monitor.next() => monitor.tend(&mut counting, false)?,
                    Some(_) = async { Some(ticks.as_mut()?.tick().await) } => {
                        previous = self.print_interval(&mut out, &counting, &previous, began.elapsed())?;
                    }
                }
            }
            monitor.tend(&mut counting, true)?;
            counting.counters.disable()?;
            let elapsed = began.elapsed();
            if ticks.is_some() {
                self.print_interval(&mut out, &counting, &previous, elapsed)?;
            } else {
                let readings = self.shown(&counting.counters.read()?, &counting.rows);
                self.tally.add(&readings, elapsed);
            }
            anyhow::Ok(())
        };
        let counted = counted.await;
        self.spent_tracepoints.0 = counting.counters.take_of_type(abi::PERF_TYPE_TRACEPOINT);
        self.spent_software = counting.counters.take_of_type(abi::PERF_TYPE_SOFTWARE);
        drop((counting.counters, monitor, survivors));
        let (was_interrupted, is_wanted) = (ending.was_signalled(), counted.is_ok());
        if !is_wanted {
            (self.spent_tracepoints, self.spent_software) = Default::default();
        }
        let counted = counted.or_else(exit::report);
        let exit = ending.finish().await?;
        counted.map(|()| Run { rows: counting.rows, scope, exit, was_interrupted, is_wanted })
    }

    /// An event that the kernel refuses leaves the others counting. A mistake in the command, a
    /// limit that was reached, or having nothing left to count, is an error.
    fn settle_failures(&mut self, counting: &mut Counting) -> Result<()> {
        let counts_nothing = counting.counters.is_empty() && !counting.has_variables();
        let mut refusals = Vec::new();
        for (row, error) in std::mem::take(&mut counting.failures) {
            match error.downcast_ref() {
                Some(counters::Error::Refused(refusal))
                    if !counts_nothing
                        && ![Errno::NOSPC, Errno::MFILE, Errno::NFILE, Errno::SRCH]
                            .contains(&refusal.errno) =>
                {
                    refusals.push((row, refusal.clone()));
                }
                Some(counters::Error::NoCpu(..)) if !counts_nothing => {
                    counting.rows[row].refusal = Some(error.to_string())
                }
                _ => return Err(error),
            }
        }
        for (row, refusal) in refusals {
            let row = &mut counting.rows[row];
            if !self.causes.contains_key(&row.name) {
                let explanation = diagnose::event(&refusal);
                let is_news = !self.has_default_events
                    && !self.causes.values().any(|it| *it == explanation.cause);
                log::log!(
                    if is_news { log::Level::Warn } else { log::Level::Debug },
                    "{explanation}"
                );
                self.causes.insert(row.name.clone(), explanation.cause);
            }
            row.refusal = self.causes.get(&row.name).cloned();
        }
        Ok(())
    }

    /// Prints them under `-v`, and adds up the CPUs unless `-A` keeps them apart.
    fn shown(&self, readings: &Readings, rows: &[Row]) -> Readings {
        let sums = tally::over_cpus(readings);
        let by_cpu = readings.iter().filter(|((_, cpu), _)| cpu.is_some());
        for (&(row, cpu), Reading { value, enabled, running, .. }) in by_cpu.chain(&sums) {
            let cpu = || cpu.map_or(String::new(), |cpu| format!(" {cpu}:"));
            log::debug!("{}:{} {value} {enabled} {running}", rows[row].name, cpu());
        }
        if self.args.no_aggr { readings.clone() } else { sums }
    }

    fn lines<'a>(&self, tally: &Tally, rows: &'a [Row]) -> Vec<tally::Line<'a>> {
        let mut lines = tally.lines(rows);
        // Few CPUs have these two, so by default they are shown only where they work.
        let is_noise = |row: &Row| {
            self.has_default_events && row.refusal.is_some() && row.name.contains("stalled-cycles")
        };
        lines.retain(|line| !is_noise(line.row));
        lines
    }

    fn print_interval(
        &self,
        out: &mut Writer,
        counting: &Counting,
        (before, then): &(Readings, Duration),
        now: Duration,
    ) -> Result<(Readings, Duration)> {
        let readings = counting.counters.read()?;
        let mut tally = Tally::default();
        tally.add(
            &self.shown(&tally::between(before, &readings, &counting.rows), &counting.rows),
            now - *then,
        );
        let lines = self.lines(&tally, &counting.rows);
        out.write_all(print::lines(&self.style, &lines, Some(now), tally.elapsed).as_bytes())
            .context(CANNOT_WRITE)?;
        Ok((readings, now))
    }
}
