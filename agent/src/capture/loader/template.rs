//! The embedded eBPF object, parsed and linked once for the captures that start together.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use aya_obj::btf::BtfFeatures;

use crate::capture::Error;
use crate::host::kernel::btf::KernelTypes;
use crate::sys::bpf;

static ELF: &[u8] = aya::include_bytes_aligned!("../../../../agent-ebpf/tripline.bpf.o");

pub struct Template {
    pub object: aya_obj::Object,
    /// Where an instruction takes a map's descriptor, it has the map's position here.
    pub map_names: Vec<String>,
    pub btf: OwnedFd,
}

impl Template {
    /// The process's one template, which is loaded anew only if nobody holds it.
    pub fn shared() -> Result<Arc<Self>, Error> {
        static HELD: Mutex<Weak<Template>> = Mutex::new(Weak::new());
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        let template = held.upgrade().map_or_else(|| Self::load().map(Arc::new), Ok)?;
        *held = Arc::downgrade(&template);
        Ok(template)
    }

    fn load() -> Result<Self, Error> {
        let mut object = aya_obj::Object::parse(ELF).map_err(io::Error::other)?;
        let log_level = [if log::log_enabled!(log::Level::Debug) { u8::MAX } else { 0 }];
        (object.patch_map_data([("AYA_LOG_LEVEL", (&log_level[..], true))].into()))
            .map_err(io::Error::other)?;

        let sections = object.functions.keys().map(|&(section, _)| section).collect();
        let definitions = std::mem::take(&mut object.maps);
        let map_names: Vec<_> = definitions.keys().cloned().collect();
        let located =
            (0..).zip(&map_names).map(|(index, name)| (name.as_str(), index, &definitions[name]));
        object.relocate_maps(located, &sections).map_err(io::Error::other)?;
        object.relocate_calls(&sections).map_err(io::Error::other)?;
        object.maps = definitions;

        // What Linux 5.10 understands: functions, global ones too, and data sections.
        let features = BtfFeatures::new(true, true, true, false, false, false, false, false);
        let btf = object.fixup_and_sanitize_btf(&features).map_err(io::Error::other)?;
        let btf = bpf::load_btf(&btf.map(|btf| btf.to_bytes()).unwrap_or_default()).map_err(
            |source| Error::Load { name: "types".into(), verifier: String::new(), source },
        )?;
        Ok(Self { object, map_names, btf })
    }
}

/// Captures that are made while the result lives share the parsing of the object and of the
/// kernel's types. What fails here fails again for each of them, which reports it.
pub fn preload() -> impl Send {
    (Template::shared().ok(), KernelTypes::shared().ok())
}
