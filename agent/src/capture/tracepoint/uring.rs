//! What a program needs to find the files of an io_uring request.

use tripline_common::lookup::Uring;
use tripline_stream::model::catalog::{EventType, Place};

use crate::host::kernel::btf;
use crate::host::kernel::btf::KernelTypes;

/// `event` is the tracepoint at which requests are submitted.
pub fn layout(types: &KernelTypes, event: &EventType) -> Result<Uring, btf::Error> {
    let field = |name: &str| match event
        .fields
        .iter()
        .find(|field| field.name == name)
        .map(|field| field.place)
    {
        Some(Place::Fixed { offset, .. }) => Ok(offset),
        _ => Err(btf::Error::Missing(format!("{}.{name}", event.name))),
    };
    let ring = types.structure("io_ring_ctx");
    // From Linux 6.13 each registered file has a node. The oldest layouts are not read.
    let nodes = || {
        let file = types.structure("io_rsrc_node").offset("file_ptr")?;
        Ok((ring.offset("file_table.data.nodes")?, ring.offset("file_table.data.nr")?, file))
    };
    let flat = |_: btf::Error| {
        types.structure("io_fixed_file").offset("file_ptr")?;
        Ok::<_, btf::Error>((ring.offset("file_table.files")?, ring.offset("nr_user_files")?, 0))
    };
    let (ring_files, ring_file_count, node_file) = nodes().or_else(flat).unwrap_or_default();
    Ok(Uring {
        is_traced: 1,
        no_follow: libc::O_NOFOLLOW as u32,
        opcode: field("opcode")?,
        ring: field("ctx")?,
        user_data: field("user_data")?.into(),
        ring_flags: ring.offset("flags")?,
        ring_sq_entries: ring.offset("sq_entries")?,
        ring_cached_sq_head: ring.offset("cached_sq_head")?,
        ring_sq_array: ring.offset("sq_array")?,
        ring_sq_sqes: ring.offset("sq_sqes")?,
        ring_files,
        ring_file_count,
        node_file,
    })
}
