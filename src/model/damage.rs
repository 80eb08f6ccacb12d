//! The reasons for which a file's chunk, and all after it, can't be used.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    CutShort,
    Corrupt,
    Oversized,
    /// The chunk is whole, and does not hold a batch that this release can read.
    Undecodable,
    NoDescription,
    /// An index in the chunk is beyond the table that it refers to.
    DanglingIndex,
    TooBulky,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Damage::CutShort => "it is cut short",
            Damage::Corrupt => "a chunk is damaged",
            Damage::Oversized => "a chunk claims to be over 64 MiB",
            Damage::Undecodable => "a chunk is damaged, or from a later cachelens",
            Damage::NoDescription => "its description is missing",
            Damage::DanglingIndex => "it refers to data that the file does not hold",
            Damage::TooBulky => "it would fill over a thousand times its size in memory",
        })
    }
}

impl std::error::Error for Damage {}
