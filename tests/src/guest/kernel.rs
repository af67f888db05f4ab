//! The kernels that `scripts/fetch-debian` provides.

use std::path::PathBuf;

use strum::{Display, EnumString, VariantArray};

use crate::binaries::cache;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
pub enum Kernel {
    #[strum(to_string = "5.10")]
    V5_10,
    #[strum(to_string = "6.1")]
    V6_1,
    #[strum(to_string = "6.12")]
    V6_12,
    /// Booted with `preempt=full`.
    #[strum(to_string = "7.3")]
    V7_3,
    /// 6.1 with PREEMPT_RT, whose tracepoints have one more common field, as RHEL 9's do.
    #[strum(to_string = "rt")]
    RealTime,
    /// 6.12, with an emulated PMU.
    #[strum(to_string = "arm64")]
    Arm64,
}

#[derive(Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Kernel {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn arch(self) -> Arch {
        if self == Self::Arm64 { Arch::Arm64 } else { Arch::Amd64 }
    }

    /// The directory of those of its modules that tests load. A guest has them in `/modules`.
    pub(super) fn modules(self) -> PathBuf {
        cache().join(format!("guest/modules-{self}"))
    }

    pub(super) fn image(self) -> PathBuf {
        cache().join(format!("guest/vmlinuz-{self}"))
    }
}
