//! The text of a tracepoint's `format` file.

const PRINT_FMT: &str = "\nprint fmt:";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it has no `{0}` line")]
    Missing(&'static str),
    #[error("cannot understand the line {0:?}")]
    Line(String),
}

#[derive(Debug, PartialEq)]
pub struct Format<'a> {
    pub name: &'a str,
    pub id: u32,
    /// The event's own fields, without the common ones.
    pub fields: Vec<Declaration<'a>>,
    /// What follows `print fmt:`.
    pub print: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Declaration<'a> {
    pub name: &'a str,
    /// For an array, the type of its elements.
    pub c_type: &'a str,
    pub shape: Shape,
    /// The offset counts from the start of the kernel's entry.
    pub offset: u16,
    pub size: u16,
    pub signed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Scalar,
    /// Older kernels give the length as it was written, such as an enum's name.
    Array(Option<u16>),
    DataLoc,
    RelLoc,
}

/// What follows `print fmt:` in a format's text.
pub fn print_fmt(text: &str) -> &str {
    text.split_once(PRINT_FMT).map_or("", |(_, print)| print.trim())
}

/// In a kernel built by Clang, `__user` and its like become
/// `__attribute__((btf_type_tag("user")))`. This leaves the types as GCC's kernels write them.
pub fn without_attributes(mut text: String) -> String {
    const START: &str = "__attribute__((";
    let mut from = 0;
    while let Some(start) = text[from..].find(START).map(|at| from + at) {
        from = start + START.len();
        let mut depth = 2;
        let closes = |byte| {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            depth == 0
        };
        if let Some(last) = text[from..].bytes().take_while(|&byte| byte != b'\n').position(closes)
        {
            let end = from + last + 1;
            text.replace_range(start..end + usize::from(text[end..].starts_with(' ')), "");
            from = start;
        }
    }
    text
}

pub fn parse(text: &str) -> Result<Format<'_>, Error> {
    let layout = text.split(PRINT_FMT).next().unwrap_or_default();
    let (mut name, mut id, mut fields) = (None, None, Vec::new());
    for line in layout.lines().map(str::trim) {
        let bad = || Error::Line(line.into());
        match line.split_once(':') {
            Some(("name", rest)) => name = Some(rest.trim()),
            Some(("ID", rest)) => id = Some(rest.trim().parse().map_err(|_| bad())?),
            Some(("field", rest)) => fields.push(declaration(rest).ok_or_else(bad)?),
            _ => {}
        }
    }
    // Real-time kernels have more common fields than the usual four.
    let common = fields.iter().take_while(|field| field.name.starts_with("common_")).count();
    fields.drain(..common);
    Ok(Format {
        name: name.ok_or(Error::Missing("name"))?,
        id: id.ok_or(Error::Missing("ID"))?,
        fields,
        print: print_fmt(text),
    })
}

/// Reads `char comm[16]; offset:8; size:16; signed:0;`.
fn declaration(line: &str) -> Option<Declaration<'_>> {
    let (declarator, attributes) = line.split_once(';')?;
    let attribute = |key| {
        let value = attributes.split(';').find_map(|part| part.trim().strip_prefix(key))?;
        value.parse::<u16>().ok()
    };
    let (offset, size) = (attribute("offset:")?, attribute("size:")?);
    offset.checked_add(size)?;

    let declarator = declarator.trim();
    let (declarator, mut shape) = match declarator.strip_suffix(']') {
        Some(open) => {
            let (before, length) = open.split_once('[')?;
            (before.trim_end(), Shape::Array(length.trim().parse().ok()))
        }
        None => (declarator, Shape::Scalar),
    };
    let (mut c_type, name) = declarator.split_at(declarator.rfind([' ', '*'])? + 1);
    for (prefix, dynamic) in [("__data_loc ", Shape::DataLoc), ("__rel_loc ", Shape::RelLoc)] {
        if let Some(rest) = c_type.strip_prefix(prefix) {
            (c_type, shape) = (rest.trim_end().trim_end_matches("[]"), dynamic);
        }
    }
    let signed = attribute("signed:") == Some(1);
    Some(Declaration { name, c_type: c_type.trim(), shape, offset, size, signed })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn declarations() -> impl Strategy<Value = (String, String, Shape, u16, u16, bool)> {
        let shape = prop_oneof![
            Just(Shape::Scalar),
            any::<Option<u16>>().prop_map(Shape::Array),
            Just(Shape::DataLoc),
            Just(Shape::RelLoc),
        ];
        let c_type = "(const |unsigned |struct )?[a-z][a-z0-9_]{0,8}( \\*)?";
        ("[d-z_][a-z0-9_]{0,8}", c_type, shape, 8..9000u16, 0..9000u16, any::<bool>())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn reads_back_what_a_kernel_would_write(
            id: u32,
            fields in prop::collection::vec(declarations(), 0..8),
        ) {
            let mut text = format!(
                "name: it\nID: {id}\nformat:\n\
                 \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\
                 \tfield:unsigned char common_preempt_lazy_count;\toffset:8;\tsize:1;\tsigned:0;\n\n"
            );
            let mut expected = Vec::new();
            for &(ref name, ref c_type, shape, offset, size, signed) in &fields {
                let declarator = match shape {
                    Shape::Scalar => format!("{c_type} {name}"),
                    Shape::Array(Some(length)) => format!("{c_type} {name}[{length}]"),
                    Shape::Array(None) => format!("{c_type} {name}[sizeof(struct in6_addr) + N]"),
                    Shape::DataLoc => format!("__data_loc {c_type}[] {name}"),
                    Shape::RelLoc => format!("__rel_loc {c_type}[] {name}"),
                };
                let sign = u8::from(signed);
                text += &format!("\tfield:{declarator};\toffset:{offset};\tsize:{size};\tsigned:{sign};\n");
                expected.push(Declaration { name, c_type, shape, offset, size, signed });
            }
            text += "\nprint fmt: \"a\nfield:b\"\n";
            let print = "\"a\nfield:b\"";
            prop_assert_eq!(parse(&text), Ok(Format { name: "it", id, fields: expected, print }));
        }

        #[test]
        fn attributes_go_and_nothing_else_does(parts in prop::collection::vec("[a-cé(*)\n]{0,6}", 1..5)) {
            let tagged = parts.join(" __attribute__((btf_type_tag(\"user\"))) ");
            prop_assert_eq!(without_attributes(tagged), parts.join(" "));
            let unclosed = format!("__attribute__((a)\n{}", parts.concat());
            prop_assert_eq!(without_attributes(unclosed.clone()), unclosed);
        }

        #[test]
        fn a_damaged_field_is_read_or_named(line in "[a-cé\\[\\]*; ]{0,12}(;offset:[0-9]{1,6};size:[0-9]{1,6};)?") {
            match parse(&format!("name: it\nID: 1\nfield:{line}\n")) {
                Ok(format) => prop_assert_eq!(format.fields.len(), 1),
                Err(error) => prop_assert!(matches!(error, Error::Line(_))),
            }
        }
    }
}
