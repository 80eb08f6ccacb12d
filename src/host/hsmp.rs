//! AMD's system management port, through the kernel's `amd_hsmp` driver. It is opened read-only, which allows no change.

use super::Machine;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// `_IOWR(0xF8, 0, struct hsmp_message)`.
const REQUEST: u32 = 3 << 30 | (size_of::<Message>() as u32) << 16 | 0xF8 << 8;

#[repr(C)]
#[derive(Default)]
struct Message {
    id: u32,
    arguments: u16,
    replies: u16,
    words: [u32; 8],
    socket: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question {
    /// The socket's power, in milliwatts.
    Power = 0x04,
    PowerLimit = 0x06,
    /// The fabric's and then the memory's, in MHz.
    Clocks = 0x0F,
}

pub trait Port {
    fn ask(&self, socket: u16, question: Question) -> Result<[u32; 2], String>;
}

pub struct Hsmp(io::Result<File>);

impl Hsmp {
    pub fn open(machine: &Machine) -> Hsmp {
        Hsmp(File::open(machine.path("dev/hsmp")))
    }
}

impl Port for Hsmp {
    fn ask(&self, socket: u16, question: Question) -> Result<[u32; 2], String> {
        let file = self.0.as_ref().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                "there is no /dev/hsmp; on Zen 3 or later, run `modprobe amd_hsmp`".into()
            }
            _ => format!("can't open /dev/hsmp: {error}"),
        })?;
        let replies = if question == Question::Clocks { 2 } else { 1 };
        let mut message = Message { id: question as u32, replies, socket, ..Message::default() };
        // SAFETY: the request names the size of the message, which the driver reads and then writes.
        match unsafe { libc::ioctl(file.as_raw_fd(), REQUEST as _, &mut message) } {
            0 => Ok([message.words[0], message.words[1]]),
            _ => Err(format!("HSMP did not answer: {}", io::Error::last_os_error())),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_request_is_the_drivers() {
        assert_eq!(super::REQUEST, 0xC02C_F800);
    }
}
