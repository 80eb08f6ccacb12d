//! Stores recordings, in files and in ClickHouse. Imports other tools' data, and symbolises stripped code
//! from debug files after it was recorded.
//!
//! A recording file is a magic number, a version, and a series of checksummed chunks. Each chunk is one
//! `Batch` as zstd-compressed MessagePack. `docs/recording.md` describes the format.

mod archive;
mod bulk;
mod collector;
mod debuginfod;
pub mod fleet;
#[cfg(test)]
mod fuzz;
mod http;
mod import;
mod naming;
pub mod outside;
mod reader;
pub mod spool;
mod writer;

pub use archive::Archive;
pub use collector::Collector;
pub use http::is_transient;
pub use import::import;
pub use naming::Namer;
pub use reader::{is_recording, list, read, read_all};
pub use writer::Writer;

/// The first bytes of a file. As in PNG, the CR, LF and Ctrl-Z expose a transfer that translated the file as
/// text.
const MAGIC: &[u8; 8] = b"CLENS\r\n\x1a";
const VERSION: u32 = 1;
/// The largest chunk, compressed or not, which bounds what a damaged length can make a reader allocate. A
/// second of a 384-thread host is about 4 MiB.
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// A chunk's CRC, which also covers its lengths and its place in the file.
fn checksum(index: u32, raw_length: u32, compressed: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for word in [index, compressed.len() as u32, raw_length] {
        hasher.update(&word.to_le_bytes());
    }
    hasher.update(compressed);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Batch, Meta, Window};
    use std::fs;

    fn window(number: u64) -> Window {
        Window { start_ns: number, duration_ns: 7, ..Window::default() }
    }

    fn three_windows() -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.clens");
        let mut writer = Writer::create(&path, false).unwrap();
        writer.write(&Batch { meta: Some(Meta::default()), ..Batch::default() }).unwrap();
        for number in 0..3 {
            writer
                .write(&Batch { windows: vec![window(number)], last: number == 2, ..Batch::default() })
                .unwrap();
        }
        writer.keep().unwrap();
        fs::read(path).unwrap()
    }

    fn assert_prefix_or_error(bytes: &[u8]) {
        if let Ok(recording) = reader::parse(bytes) {
            assert!(recording.damage.is_some() && recording.windows.len() < 3);
            assert!(recording.windows.iter().zip(0..).all(|(found, number)| *found == window(number)));
        }
    }

    #[test]
    fn a_file_cut_anywhere_gives_its_whole_chunks() {
        let bytes = three_windows();
        let whole = reader::parse(&bytes[..]).unwrap();
        assert_eq!((whole.windows.len(), whole.damage), (3, None));
        assert_eq!(reader::parse(&bytes[..bytes.len() - 1]).unwrap().windows.len(), 2);
        (0..bytes.len()).for_each(|length| assert_prefix_or_error(&bytes[..length]));
    }

    #[test]
    fn no_changed_byte_gives_a_wrong_number() {
        let whole = three_windows();
        for (offset, flipped_bits) in
            (0..whole.len()).flat_map(|offset| [(offset, 1), (offset, 0x80), (offset, 0xff)])
        {
            let mut bytes = whole.clone();
            bytes[offset] ^= flipped_bits;
            assert_prefix_or_error(&bytes);
        }
    }

    #[test]
    fn an_existing_file_survives_until_a_forced_recording_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.clens");
        fs::write(&path, "old").unwrap();
        assert!(Writer::create(&path, false).err().unwrap().to_string().contains("--force"));
        drop(Writer::create(&path, true).unwrap());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        Writer::create(&path, true).unwrap().keep().unwrap();
        assert!(is_recording(&path));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}
