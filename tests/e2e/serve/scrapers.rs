use std::io::{Read, Write};
use std::net::TcpStream;

use tripline_tests::service::{Service, Target, get};

use super::seeks;

#[test]
fn stalled_scrapers_on_host_leave_room_for_others() {
    let mut target = Target::start("$W lseek --count 5000");
    let service = Service::start(&(seeks("a", &target) + "by = 'offset'\nmax-series = 5000"));
    target.go();
    let ask = || {
        let mut connection = TcpStream::connect(&service.address).unwrap();
        connection.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        connection
    };
    let stalled = Vec::from_iter((0..40).map(|_| ask()));
    assert_eq!(get(&service.address, "/healthz").0, 200);
    assert_eq!(service.metric("tripline_events_total"), 5000.0);
    for mut connection in stalled {
        let mut answer = String::new();
        connection.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
    }
}
