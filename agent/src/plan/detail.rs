//! The details that `--with` adds to every event, and what each one needs of a capture.

use tripline_common::settings::feature;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// The real user id
    Uid,
    /// The executable's path
    Exe,
    /// The command line
    Args,
    /// The chain of parents
    Parents,
    /// The cgroup, and the container if it names one
    Cgroup,
    /// The file that each path or descriptor names
    Path,
}

pub struct DetailNeeds {
    /// The `feature` bit that makes the programs add its section, or 0 if every header has it.
    pub feature: u32,
    /// Whether the programs send it as a path's components, which the agent must join.
    pub joins_path: bool,
}

impl Detail {
    pub fn needs(self) -> DetailNeeds {
        let (feature, joins_path) = match self {
            Self::Uid => (0, false),
            Self::Exe => (feature::EXECUTABLE, true),
            Self::Args => (feature::ARGUMENTS, false),
            Self::Parents => (feature::PARENTS, false),
            Self::Cgroup => (feature::CGROUP, true),
            Self::Path => (feature::FILE_LOOKUPS, true),
        };
        DetailNeeds { feature, joins_path }
    }
}
