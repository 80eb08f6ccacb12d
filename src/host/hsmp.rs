//! Queries AMD's Host System Management Port (HSMP), through the kernel's `amd_hsmp` driver. The device is
//! opened read-only, so no setting can change.

use super::Machine;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The driver's one ioctl, `_IOWR(0xF8, 0, struct hsmp_message)`.
const IOCTL_REQUEST: u32 = 3 << 30 | (size_of::<Message>() as u32) << 16 | 0xF8 << 8;

/// The kernel's `struct hsmp_message`.
#[repr(C)]
#[derive(Default)]
struct Message {
    id: u32,
    argument_count: u16,
    response_words: u16,
    /// The arguments on the way in, and the response on the way out.
    words: [u32; 8],
    socket: u16,
}

/// The HSMP messages that we send, with their IDs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Query {
    /// The socket's power, in milliwatts.
    Power = 0x04,
    /// The socket's power limit, in milliwatts.
    PowerLimit = 0x06,
    /// The clock of the data fabric and then that of the memory, in MHz.
    Clocks = 0x0F,
}

/// A source of HSMP responses. Tests supply their own.
pub trait Port {
    /// Returns the first two words of the response, or the reason why there is none.
    fn ask(&self, socket: u16, query: Query) -> Result<[u32; 2], String>;
}

pub struct Hsmp(io::Result<File>);

impl Hsmp {
    pub fn open(machine: &Machine) -> Hsmp {
        Hsmp(File::open(machine.path("dev/hsmp")))
    }
}

impl Port for Hsmp {
    fn ask(&self, socket: u16, query: Query) -> Result<[u32; 2], String> {
        let file = self.0.as_ref().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                "there is no /dev/hsmp; on Zen 3 or later, run `modprobe amd_hsmp`".into()
            }
            _ => format!("can't open /dev/hsmp: {error}"),
        })?;
        let response_words = if query == Query::Clocks { 2 } else { 1 };
        let mut message = Message { id: query as u32, response_words, socket, ..Message::default() };
        // SAFETY: the request names the size of the message, which the driver reads and then writes.
        match unsafe { libc::ioctl(file.as_raw_fd(), IOCTL_REQUEST as _, &mut message) } {
            0 => Ok([message.words[0], message.words[1]]),
            _ => Err(format!("HSMP did not answer: {}", io::Error::last_os_error())),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ioctl_number_matches_the_drivers() {
        assert_eq!(super::IOCTL_REQUEST, 0xC02C_F800);
    }
}
