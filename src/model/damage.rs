//! Lists the ways in which a recording file can be damaged. A file is a series of checksummed chunks, and a
//! reader stops at the first chunk that it can't use.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    CutShort,
    Corrupt,
    Oversized,
    /// The chunk's checksum is right, but this release can't decode its contents.
    Undecodable,
    /// The first chunk does not hold the recording's metadata.
    NoDescription,
    /// The chunk has an index beyond the table that it refers to, or an impossible value.
    DanglingIndex,
    /// The file would take far more memory than its size justifies, as a decompression bomb does.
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
