//! The runs of `stat`, from opening the counters to printing them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::Signal;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::Args;
use crate::cmd::output;
use crate::count::print::{self, Style};
use crate::count::tally::{self, Mean, Row, Tally};
use crate::count::{self, Reading, Readings};
use crate::counting::{Counting, Lookout};
use crate::decode::escape;
use crate::diagnose;
use crate::host::cpus;
use crate::host::pmu::Pmus;
use crate::launch::{Child, Exit, Inherited};
use crate::model::scope::{Scope, Tasks};
use crate::open::abi;
use crate::session::ending::{Signals, Targets};
use crate::session::ending::{end_command, or_never};
use crate::sys::closer::SlowToClose;
use crate::sys::readiness::readable;

struct Stat<'a> {
    args: &'a Args,
    has_default_events: bool,
    style: Style,
    signals: Signals,
    pmus: Pmus,
    /// Created once the events are open, so that a mistake leaves an old file alone.
    out: Option<File>,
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
}

pub async fn all(args: &Args, has_default_events: bool, inherited: &Inherited) -> Result<ExitCode> {
    let (style, signals) = (args.style(), Signals::catch()?);
    let mut stat = Stat {
        args,
        has_default_events,
        style,
        signals,
        pmus: Pmus::host(),
        out: None,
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
            .once(&mut child)
            .await
            .inspect_err(|_| child.iter().for_each(|it| it.signal(Signal::TERM)))?;
        if let Some(exit) = run.exit {
            user.add(exit.user.as_secs_f64());
            system.add(exit.system.as_secs_f64());
            // A later success must not hide a run that failed.
            code = if code == 0 { exit.code() } else { code };
        }
        if run.was_interrupted || args.interval.is_some() || stat.tally.runs() == args.repeat {
            break run;
        }
    };
    if args.interval.is_none() {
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
        stat.write(&text)?;
    }
    Ok(code.into())
}

fn subject(args: &Args, scope: &Scope) -> String {
    let ids = || scope.ids().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let subject = match (&scope.tasks, &scope.cpus) {
        (Tasks::Command(_), _) => format!("'{}'", args.scope.command.join(" ".as_ref()).display()),
        (Tasks::Processes(_), _) => format!("process id '{}'", ids()),
        (Tasks::Threads(_), _) => format!("thread id '{}'", ids()),
        (Tasks::Cgroup(path), _) => format!("cgroup '{}'", path.display()),
        (Tasks::All, Some(list)) => format!("'CPU(s) {}'", cpus::format_list(list)),
        (Tasks::All, None) => "'system wide'".into(),
    };
    escape::to_text(subject.as_bytes())
}

impl Stat<'_> {
    async fn once(&mut self, child: &mut Option<Child>) -> Result<Run> {
        let scope = self.args.scope.scope(child.as_ref());
        let mut lookout = Lookout::new(&scope, Duration::from_secs(1));
        let mut counting = Counting::open(&self.args.events, &scope, &self.pmus)?;
        self.settle_failures(&mut counting)?;
        let targets = Targets::find(&scope.tasks)?;
        if self.out.is_none() {
            self.out = Some(output::open(self.args.file())?);
        }
        let began = Instant::now();
        counting.counters.enable()?;
        if let Some(child) = child
            && let Some(_at_entry) = counting.release(child, &scope)?
        {
            self.settle_failures(&mut counting).inspect_err(|_| child.signal(Signal::KILL))?;
            counting.counters.enable()?;
        }
        log::debug!("counting");

        let mut ticks =
            self.args.interval.map(|every| tokio::time::interval_at(began + every, every));
        ticks.iter_mut().for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Skip));
        let deadline = self.args.scope.duration.map(|duration| began + duration);
        let mut previous = (Readings::new(), Duration::ZERO);
        let signal = loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => break Some(signal),
                () = or_never(child.as_ref().map(readable)) => break None,
                () = targets.ended() => break None,
                () = or_never(deadline.map(sleep_until)) => break None,
                () = lookout.next() => counting.counters.revive()?,
                Some(_) = async { Some(ticks.as_mut()?.tick().await) } => {
                    previous = self.print_interval(&counting, &previous, began.elapsed())?;
                }
            }
        };

        counting.counters.revive()?;
        counting.counters.disable()?;
        let elapsed = began.elapsed();
        if ticks.is_some() {
            self.print_interval(&counting, &previous, elapsed)?;
        } else {
            let readings = self.shown(&counting.counters.read()?, &counting.rows);
            self.tally.add(&readings, elapsed);
        }
        self.spent_tracepoints.0 = counting.counters.take_of_type(abi::PERF_TYPE_TRACEPOINT);
        self.spent_software = counting.counters.take_of_type(abi::PERF_TYPE_SOFTWARE);
        drop(counting.counters);
        if let Some(child) = child {
            end_command(child, signal, &mut self.signals).await?;
        }
        let exit = child.as_mut().map(Child::wait).transpose()?;
        Ok(Run { rows: counting.rows, scope, exit, was_interrupted: signal.is_some() })
    }

    /// An event that the kernel refuses leaves the others counting. A mistake in the command, a
    /// limit that was reached, or having nothing left to count, is an error.
    fn settle_failures(&mut self, counting: &mut Counting) -> Result<()> {
        let counts_nothing = counting.counters.is_empty() && !counting.has_variables();
        let mut refusals = Vec::new();
        for (row, error) in std::mem::take(&mut counting.failures) {
            match error.downcast_ref() {
                Some(count::Error::Refused(refusal))
                    if !counts_nothing
                        && ![Errno::NOSPC, Errno::MFILE, Errno::NFILE, Errno::SRCH]
                            .contains(&refusal.errno) =>
                {
                    refusals.push((row, refusal.clone()));
                }
                Some(count::Error::NoCpu(..)) if !counts_nothing => {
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
        for (&(row, cpu), Reading { value, enabled, running }) in by_cpu.chain(&sums) {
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
        &mut self,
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
        self.write(&print::lines(
            &self.style,
            &self.lines(&tally, &counting.rows),
            Some(now),
            tally.elapsed,
        ))?;
        Ok((readings, now))
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.out
            .iter()
            .try_for_each(|mut out| out.write_all(text.as_bytes()))
            .context("cannot write the counts")
    }
}
