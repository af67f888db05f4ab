use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::EVENT;

use super::{Traced, shell};

#[test]
fn steps_of_the_wall_clock_in_a_guest() {
    guest::on(&[Kernel::V6_1], || {
        let mut traced = Traced::start("--count 1000000000 --rate 200 --hop", "");
        for day in ["2030-05-06", "2041-01-02", "2012-03-04"] {
            shell(&format!("date -us '{day} 12:00:00'"));
            traced.wait_for_new(&[&format!(r#""time":"{day}T12:0"#)]);
        }
        let offsets = traced.interrupt().integers(EVENT, "offset");
        assert_eq!(offsets, Vec::from_iter(0..offsets.len() as i64));
    });
}
