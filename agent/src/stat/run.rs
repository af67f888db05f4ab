//! The runs of `stat`, from opening the counters to printing them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::io::Errno;
use rustix::process::Signal;
use rustix::thread::CapabilitySet;
use tokio::time::{Instant, MissedTickBehavior};
use tripline_stream::decode::escape;

use super::counters::{self, Reading, Readings};
use super::counting::Counting;
use super::derived;
use super::monitor::CounterMonitor;
use super::orphans::Orphans;
use super::print::{self, CountFormat};
use super::results::{self, CountLine, CountRow, Mean, RunResults};
use crate::host::cpus;
use crate::host::kernel::pmu::Pmus;
use crate::host::kernel::policy::Policy;
use crate::host::process::launch::{Child, Exit, Inherited};
use crate::options::{EventArgs, ScopeArgs, Usage};
use crate::perf::abi;
use crate::spec::event::Selection;
use crate::spec::scope::{Scope, Tasks};
use crate::sys::closer::SlowToClose;
use crate::workload::ending::Ending;
use crate::workload::signals::Signals;
use crate::workload::targets::Targets;
use crate::{diagnose, spec};

/// How often to look for counters that the kernel has ended. On CPUs the kernel announces most. On
/// tasks, a wakeup for each exec would add to the switches that are being counted.
const CPU_POLL_INTERVAL: Duration = Duration::from_secs(1);
const TASK_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct StatOptions {
    pub events: EventArgs,
    pub scope: ScopeArgs,
    pub repeat: u32,
    pub interval: Option<Duration>,
    /// Whether each CPU's count is shown apart.
    pub by_cpu: bool,
    pub no_wait: bool,
    pub format: CountFormat,
    /// Whether the counts need standard output to themselves, so that the command must not use it.
    pub takes_stdout: bool,
}

/// Where the counts are printed.
pub trait CountOutput {
    /// Makes sure that the output can be written, before a command runs.
    fn create(&mut self) -> Result<()>;

    /// Replaces the output's old content, once the run has begun.
    fn begin(&mut self) -> Result<()>;

    fn print(&mut self, text: &str) -> Result<()>;

    /// Reports a failure at once, since the command may run on for long. Returns the run's result.
    fn fail(&self, error: anyhow::Error) -> Result<()>;
}

struct Stat<'a> {
    args: &'a StatOptions,
    has_default_events: bool,
    pmus: Pmus,
    output: &'a mut dyn CountOutput,
    /// The cause of each refusal so far, by event.
    causes: HashMap<String, String>,
    results: RunResults,
    /// The last run's events. While one of a kind is open, the kernel need not patch its own code to
    /// open the next.
    spent_tracepoints: SlowToClose,
    spent_software: Vec<OwnedFd>,
}

struct FinishedRun {
    rows: Vec<CountRow>,
    scope: Scope,
    exit: Option<Exit>,
    was_interrupted: bool,
    /// This is false once the output's reader has gone.
    is_wanted: bool,
}

/// Counts as often as `-r` asks and prints the result. `open_output` comes after the usage checks.
pub async fn run<Output: CountOutput>(
    mut args: StatOptions,
    inherited: &Inherited,
    open_output: impl FnOnce() -> Result<Output>,
) -> Result<ExitCode> {
    let scope = args.scope.scope(None);
    let is_per_cpu = scope.is_per_cpu() && !(args.scope.launches() && scope.is_default);
    ensure!(
        is_per_cpu || !args.by_cpu,
        Usage("-A shows each CPU's count, so it needs -a, -C or --cgroup".into())
    );
    let has_default_events = args.events.selections.is_empty();
    if has_default_events {
        args.events.selections.push(default_events(is_per_cpu)?);
    }
    let (args, output, signals) = (&args, &mut open_output()?, Signals::catch(None)?);
    let mut stat = Stat {
        args,
        has_default_events,
        pmus: Pmus::host(),
        output,
        causes: HashMap::new(),
        results: RunResults::default(),
        spent_tracepoints: SlowToClose::default(),
        spent_software: Vec::new(),
    };
    let (mut user, mut system, mut code) = (Mean::default(), Mean::default(), 0);
    let last = loop {
        let mut child = args.scope.hold(inherited, args.takes_stdout)?;
        let run = stat
            .once(&mut child, &signals)
            .await
            .inspect_err(|_| child.iter().for_each(|child| child.signal(Signal::TERM)))?;
        if let Some(exit) = run.exit {
            user.add(exit.user.as_secs_f64());
            system.add(exit.system.as_secs_f64());
            // A later success must not hide a run that failed.
            code = if code == 0 { exit.code() } else { code };
        }
        if run.was_interrupted
            || !run.is_wanted
            || args.interval.is_some()
            || stat.results.runs() == args.repeat
        {
            break run;
        }
    };
    if args.interval.is_none() && last.is_wanted {
        let RunResults { elapsed, .. } = stat.results;
        let mut text =
            print::lines(&args.format, &stat.lines(&stat.results, &last.rows), None, elapsed);
        if args.format == CountFormat::Table {
            let runs = if args.repeat > 1 {
                format!(" ({} runs)", stat.results.runs())
            } else {
                String::new()
            };
            let cpu_time = matches!(last.scope.tasks, Tasks::Command(_)).then_some([user, system]);
            let (subject, times) = (subject(args, &last.scope), print::times(elapsed, cpu_time));
            text = format!("\n Performance counter stats for {subject}{runs}:\n\n{text}{times}");
        }
        stat.output.print(&text).or_else(|error| stat.output.fail(error))?;
    }
    Ok(code.into())
}

fn default_events(is_per_cpu: bool) -> Result<Selection> {
    let clock = if is_per_cpu { "cpu-clock" } else { "task-clock" };
    let others = "page-faults,cycles,instructions,branches,branch-misses,stalled-cycles-frontend,stalled-cycles-backend";
    let policy = Policy::read();
    let list = if is_per_cpu || policy.paranoid != Some(2) || policy.grants(CapabilitySet::PERFMON)
    {
        format!("{clock},context-switches,cpu-migrations,{others}")
    } else {
        // Switches and migrations happen in the kernel, so in user mode they would count 0.
        log::info!("counting user mode only: kernel mode needs CAP_PERFMON");
        format!("{clock}:u,{}:u", others.replace(',', ":u,"))
    };
    Ok(Selection { events: spec::parse(&list)?, ..Default::default() })
}

/// Names what was counted, for the table's heading.
fn subject(args: &StatOptions, scope: &Scope) -> String {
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
    async fn once(&mut self, child: &mut Option<Child>, signals: &Signals) -> Result<FinishedRun> {
        let scope = self.args.scope.scope(child.as_ref());
        let mut counting = Counting::open(&self.args.events, &scope, &self.pmus)?;
        self.handle_failures(&mut counting)?;
        let targets = Targets::named(&self.args.scope.pid, &self.args.scope.tid)?;
        let mut orphans = match self.args.no_wait {
            true => Ok(Orphans::default()),
            false => Orphans::follow(&scope),
        };
        self.output.create()?;
        let every = if scope.is_per_cpu() { CPU_POLL_INTERVAL } else { TASK_POLL_INTERVAL };
        let mut monitor = CounterMonitor::new(&counting, &scope, every);
        let began = Instant::now();
        counting.counters.enable()?;
        if let Some(child) = child
            && let Some(command) = counting.release(child, &scope, monitor.execs.as_mut())?
        {
            self.handle_failures(&mut counting)?;
            counting.counters.enable()?;
            command.resume();
        }
        log::debug!("counting");

        let remaining = self.args.scope.duration.map(|limit| limit.saturating_sub(began.elapsed()));
        let mut ending = Ending::new(signals, child.as_mut(), targets, remaining);
        let counted = async {
            self.output.begin()?;
            let mut ticks =
                self.args.interval.map(|every| tokio::time::interval_at(began + every, every));
            ticks
                .iter_mut()
                .for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Skip));
            let mut previous = (Readings::new(), Duration::ZERO);
            let mut reached = std::pin::pin!(ending.reached(|| match &mut orphans {
                Ok(orphans) => orphans.find(),
                Err(error) => Err(anyhow::anyhow!("{error:#}")),
            }));
            loop {
                tokio::select! {
                    biased;
                    () = &mut reached => break,
                    () = monitor.next() => monitor.poll(&mut counting, false)?,
                    Some(_) = async { Some(ticks.as_mut()?.tick().await) } => {
                        previous = self.print_interval(&counting, &previous, began.elapsed())?;
                    }
                }
            }
            monitor.poll(&mut counting, true)?;
            counting.counters.disable()?;
            let elapsed = began.elapsed();
            if ticks.is_some() {
                self.print_interval(&counting, &previous, elapsed)?;
            } else {
                let readings = self.shown(&counting.counters.read()?, &counting.rows);
                self.results.add(&readings, elapsed);
            }
            anyhow::Ok(())
        };
        let counted = counted.await;
        self.spent_tracepoints.0 = counting.counters.take_of_type(abi::PERF_TYPE_TRACEPOINT);
        self.spent_software = counting.counters.take_of_type(abi::PERF_TYPE_SOFTWARE);
        drop((counting.counters, monitor, orphans));
        let (was_interrupted, is_wanted) = (ending.was_signalled(), counted.is_ok());
        if !is_wanted {
            (self.spent_tracepoints, self.spent_software) = Default::default();
        }
        let counted = counted.or_else(|error| self.output.fail(error));
        let exit = ending.finish().await?;
        counted.map(|()| FinishedRun {
            rows: counting.rows,
            scope,
            exit,
            was_interrupted,
            is_wanted,
        })
    }

    /// An event that the kernel refuses leaves the others counting. A mistake in the command, a
    /// limit that was reached, or having nothing left to count, is an error.
    fn handle_failures(&mut self, counting: &mut Counting) -> Result<()> {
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
                    && !self.causes.values().any(|cause| *cause == explanation.cause);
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

    /// Logs the readings under `-v`, and adds up the CPUs unless `-A` keeps them apart.
    fn shown(&self, readings: &Readings, rows: &[CountRow]) -> Readings {
        let sums = results::over_cpus(readings);
        let by_cpu = readings.iter().filter(|((_, cpu), _)| cpu.is_some());
        for (&(row, cpu), Reading { value, enabled, running, .. }) in by_cpu.chain(&sums) {
            let cpu = || cpu.map_or(String::new(), |cpu| format!(" {cpu}:"));
            log::debug!("{}:{} {value} {enabled} {running}", rows[row].name, cpu());
        }
        if self.args.by_cpu { readings.clone() } else { sums }
    }

    fn lines<'a>(&self, results: &RunResults, rows: &'a [CountRow]) -> Vec<CountLine<'a>> {
        let mut lines = results.lines(rows);
        derived::fill(&mut lines, results.elapsed.value);
        // Few CPUs count stalled cycles, so by default they are shown only where they work.
        let is_noise = |row: &CountRow| {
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
        let mut results = RunResults::default();
        results.add(
            &self.shown(&results::between(before, &readings, &counting.rows), &counting.rows),
            now - *then,
        );
        let lines = self.lines(&results, &counting.rows);
        self.output.print(&print::lines(&self.args.format, &lines, Some(now), results.elapsed))?;
        Ok((readings, now))
    }
}
