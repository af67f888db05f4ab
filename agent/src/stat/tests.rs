use std::time::Duration;

use super::counters::{Reading, Readings};
use super::derived;
use crate::perf::{Request, abi};
use crate::stat::print;
use crate::stat::print::CountFormat;
use crate::stat::results::{CountRow, RunResults};

fn hardware(name: &str, config: u32) -> CountRow {
    let attr = Some(Request::new(name, abi::PERF_TYPE_HARDWARE, config.into()).attr);
    CountRow { name: name.into(), scale: 1.0, attr, ..Default::default() }
}

fn printed(style: CountFormat, rows: &[CountRow], runs: &[&[[u64; 3]]]) -> String {
    let mut results = RunResults::default();
    for run in runs {
        let reading = |(row, &[value, enabled, running]): (usize, &[u64; 3])| {
            ((row, None), Reading { value, enabled, running, ..Reading::default() })
        };
        results
            .add(&Readings::from_iter(run.iter().enumerate().map(reading)), Duration::from_secs(1));
    }
    let mut lines = results.lines(rows);
    derived::fill(&mut lines, results.elapsed.value);
    print::lines(&style, &lines, None, results.elapsed)
}

#[test]
fn a_multiplexed_count_is_scaled_and_one_that_never_ran_is_not_zero() {
    let rows = [hardware("cycles", 0), hardware("instructions", 1), hardware("branches", 4)];
    let table =
        printed(CountFormat::Table, &rows, &[&[[500_000, 8, 2], [3_000_000, 8, 8], [0, 8, 0]]]);
    let lines: Vec<_> = table.lines().map(str::trim_start).collect();
    assert_eq!(lines[0], "2,000,000      cycles        (25.00%)");
    assert_eq!(lines[1], "3,000,000      instructions  #    1.500 insn per cycle");
    assert!(
        lines[2].starts_with("<not counted>      branches      # it never got a counter"),
        "{table}"
    );
}

#[test]
fn repeats_give_the_mean_and_its_standard_error() {
    let rows = [hardware("a,b", 4)];
    let values =
        printed(CountFormat::Separated(",".into()), &rows, &[&[[90, 5, 5]], &[[110, 5, 5]]]);
    assert_eq!(values, "100,,\"a,b\",10.00%,5,100.00,,\n");
}

#[test]
fn counts_of_different_modes_make_no_ratio() {
    let mut rows = [hardware("cycles:u", 0), hardware("instructions", 1)];
    rows[0].attr.as_mut().unwrap().set_exclude_kernel(1);
    assert!(!printed(CountFormat::Json, &rows, &[&[[1, 1, 1], [2, 1, 1]]]).contains("metric"));
}
