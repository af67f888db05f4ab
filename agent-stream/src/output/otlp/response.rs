//! Tells an `ExportLogsServiceResponse` from whatever else a server may answer with.

use serde::Deserialize;
use serde_json::Value;

use crate::output::protobuf;
use crate::output::protobuf::WireValue;

const PARTIAL_SUCCESS: u64 = 1;
const REJECTED: u64 = 1;
const ERROR_MESSAGE: u64 = 2;

#[derive(Debug, Default, PartialEq)]
pub struct Response {
    pub rejected: u64,
    pub why: Vec<u8>,
}

/// `None` if it is something else, such as a proxy's login page. Some collectors answer with
/// nothing at all, and some in JSON whatever they were sent.
pub fn parse(media_type: Option<&str>, body: &[u8]) -> Option<Response> {
    match media_type.map(str::to_ascii_lowercase) {
        Some(kind) if kind.contains("html") => None,
        _ if body.is_empty() => Some(Response::default()),
        Some(kind) if kind.contains("json") => from_json(body),
        Some(kind) if kind.contains("protobuf") => from_protobuf(body),
        // Without a content type to go by, it must have the one field that a response can have.
        _ => protobuf::find(body, PARTIAL_SUCCESS).and_then(|_| from_protobuf(body)),
    }
}

fn whole(message: &[u8]) -> Option<&[u8]> {
    protobuf::is_message(message).then_some(message)
}

fn from_protobuf(body: &[u8]) -> Option<Response> {
    let partial = match protobuf::find(whole(body)?, PARTIAL_SUCCESS) {
        Some(WireValue::Bytes(partial)) => whole(partial)?,
        Some(WireValue::Number(_)) => return None,
        None => &[],
    };
    let mut response = Response::default();
    if let Some(WireValue::Number(count)) = protobuf::find(partial, REJECTED) {
        response.rejected = count;
    }
    if let Some(WireValue::Bytes(why)) = protobuf::find(partial, ERROR_MESSAGE) {
        response.why = why.into();
    }
    Some(response)
}

fn from_json(body: &[u8]) -> Option<Response> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Outer {
        #[serde(default, alias = "partial_success")]
        partial_success: Value,
    }
    let partial = serde_json::from_slice::<Outer>(body).ok()?.partial_success;
    let member = |camel, snake| partial.get(camel).or(partial.get(snake));
    // Protobuf's JSON has a 64-bit number as a string.
    let count = |number: &Value| number.as_u64().or_else(|| number.as_str()?.parse().ok());
    let rejected = member("rejectedLogRecords", "rejected_log_records").map_or(Some(0), count)?;
    let why = member("errorMessage", "error_message").and_then(Value::as_str).unwrap_or_default();
    Some(Response { rejected, why: why.into() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::output::protobuf::ProtoMessage;

    const PROTOBUF: Option<&str> = Some("application/x-protobuf");
    const JSON: Option<&str> = Some("application/json");

    #[test]
    fn only_a_response_is_taken_for_one() {
        for (kind, body, rejected) in [
            (None, "", Some(0)),
            (PROTOBUF, "\n\0", Some(0)),
            (JSON, "{}", Some(0)),
            (JSON, r#"{"partialSuccess":{"rejectedLogRecords":"3"}}"#, Some(3)),
            (JSON, r#"{"error":"log in"}"#, None),
            (Some("text/html"), "", None),
            (Some("text/plain"), "hi", None),
            (PROTOBUF, "<html>Please log in</html>", None),
        ] {
            assert_eq!(
                parse(kind, body.as_bytes()).map(|response| response.rejected),
                rejected,
                "{body}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_response_is_read_back_whole_or_not_at_all(count in 1..u64::MAX, why in ".{0,200}", cut in 1..9usize) {
            let mut response = Vec::new();
            ProtoMessage(&mut response).nested(PARTIAL_SUCCESS, |partial| {
                partial.fixed(7, count);
                partial.text(ERROR_MESSAGE, &why);
                partial.number(REJECTED, count);
            });
            prop_assert_eq!(parse(PROTOBUF, &response), Some(Response { rejected: count, why: why.into() }));
            prop_assert_eq!(parse(PROTOBUF, &response[..response.len() - cut]), None);
        }
    }
}
