use tripline_stream::model::catalog::{Place, Type};

use super::*;

#[test]
fn arrays_are_told_from_strings() {
    let text = "name: it\nID: 1\nformat:\n\
        field:char comm[TASK_COMM_LEN]; offset:8; size:16; signed:1;\n\
        field:u32 counts[NR_KINDS]; offset:24; size:12; signed:0;\n\
        field:odd_t odd[2]; offset:36; size:4; signed:1;\n\
        field:__data_loc char[] raw; offset:40; size:4; signed:1;\n\
        field:__rel_loc char[] name; offset:44; size:4; signed:1;\n\
        field:__data_loc unsigned long[] cpus; offset:48; size:4; signed:0;\n\
        field:char id[16]; offset:52; size:16; signed:1;\n\
        print fmt: \"%s %s %pU\", __print_hex(__get_dynamic_array(raw), 4), __get_bitmask(cpus), REC->id";
    let array = |element_size, signed| Type::Array { element_size, signed };
    let expected = [
        ("comm", Place::Fixed { offset: 0, size: 16 }, Type::Text),
        ("counts", Place::Fixed { offset: 16, size: 12 }, array(4, false)),
        ("odd", Place::Fixed { offset: 28, size: 4 }, array(2, true)),
        ("raw", Place::DataLoc { offset: 32 }, array(1, false)),
        ("name", Place::RelLoc { offset: 36 }, Type::Text),
        ("cpus", Place::DataLoc { offset: 40 }, Type::CpuMask),
        ("id", Place::Fixed { offset: 44, size: 16 }, array(1, false)),
    ];
    let fields = from_format("test", text).unwrap().event.fields;
    let layout = fields.iter().map(|field| (&*field.name, field.place, field.ty.clone()));
    assert_eq!(Vec::from_iter(layout), expected);
}
