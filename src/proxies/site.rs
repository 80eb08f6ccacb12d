//! Describes a site: one instruction to probe, with what the probe does there and where it finds the
//! request's key, route and status. A route is a class of requests, usually read from the path.

use crate::profiles::{Action, Key, Probe, RouteSource, StatusSource};
use crate::target::{Binary, ElfAddress, FileOffset, prologue};
use anyhow::{Context, Result};
use iced_x86::Register;
use std::ops::Range;
use std::rc::Rc;

#[derive(Clone)]
pub struct Site {
    pub binary: Rc<Binary>,
    pub file_offset: FileOffset,
    pub symbol: String,
    /// Whether the kernel can't emulate the instruction, so that each hit costs a second trap.
    pub single_stepped: bool,
    pub actions: Vec<Action>,
    /// Where the site finds the value that identifies its request while that is in flight.
    pub key: Key,
    /// Only a site that starts a request has a route.
    pub route: Option<Route>,
    /// Whether sampled stacks hold a pointer to their request, so that a sample can find its route while no
    /// probe is attached.
    pub route_is_on_stack: bool,
    /// The function that runs the event loop, as offsets from the start of the executable's code. The search
    /// of a stack for its request starts below that function. The range is empty if it is not known.
    pub event_loop: Range<u32>,
    pub status: Option<Status>,
    /// Where the arguments are, as a USDT mark's note gives them. It is `None` where the calling convention holds.
    pub operands: Option<Vec<Operand>>,
    /// Whether every request reaches this site, or another of its probe.
    pub is_on_every_request: bool,
}

/// Where a site finds its request's route. Each offset is from the first argument.
#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    /// Every request that starts at the site has this route.
    Named(String),
    /// The first argument points to a request structure, such as NGINX's.
    Fields(RequestFields),
    /// The second and third arguments are the address and the length of an HTTP/1 request, or the third and
    /// fourth if Rust passes a pointer for the result first.
    RequestLine,
    /// The offsets of the URI's path and authority, in either order. Each is a pointer and then a length.
    UriSlices([u32; 2]),
    /// The second and third arguments are the address and the length of a path, or of a name.
    Arguments,
}

/// The offsets of a request's strings, each of which is a length and then a pointer. The host and the method
/// serve only `--route` rules, and the protocol only tells HTTP/2 and later from HTTP/1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequestFields {
    pub path: u32,
    /// The path as the client sent it, if `path` is one that the proxy decodes and may rewrite.
    pub raw_path: Option<u32>,
    pub host: Option<u32>,
    pub method: Option<u32>,
    pub protocol: Option<u32>,
}

/// Where a site that ends a request finds the response's status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    /// The status is a 16-bit field at this offset from the first argument, or with `Action::Respond` from
    /// the key.
    Field(u32),
    SecondArgument,
    /// The status is the one that a site with `Action::Respond` last saw for the request.
    Responded,
}

/// The order of the kernel's `struct pt_regs` on x86-64, in which four other fields come before the stack pointer.
pub const PT_REGS_ORDER: [Register; 20] = {
    use Register::*;
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI, RIP, RIP, RIP, RIP, RSP]
};

/// Where a USDT mark's argument is. A register is given by its index in the kernel's `struct pt_regs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OperandLocation {
    Constant(i64),
    Register(u16),
    /// A base register and a displacement.
    Memory(u16, i64),
}

/// The size and the place of one argument of a USDT mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand {
    pub bytes: u8,
    pub place: OperandLocation,
}

impl Operand {
    /// A word in a register or, with a displacement, in the memory that the register points to.
    pub(super) fn word(register: Register, displacement: Option<i64>) -> Option<Operand> {
        let slot =
            PT_REGS_ORDER.iter().position(|&known| known == register && known != Register::RIP)? as u16;
        let place =
            displacement.map_or(OperandLocation::Register(slot), |at| OperandLocation::Memory(slot, at));
        Some(Operand { bytes: 8, place })
    }
}

impl Site {
    /// Whether the two sites are the same instruction.
    pub fn is_at(&self, other: &Site) -> bool {
        self.binary.id == other.binary.id && self.file_offset == other.file_offset
    }

    /// Makes a site from a profile's probe. The route and the status are left as `None` if their offsets must
    /// be read from the binary.
    pub(super) fn new(
        binary: &Rc<Binary>,
        probe: &Probe,
        symbol: &str,
        elf_address: ElfAddress,
    ) -> Result<Site> {
        let route = match probe.route_to_read() {
            Some(RouteSource::Symbol) => Some(Route::Named(symbol.into())),
            Some(RouteSource::RequestLine) => Some(Route::RequestLine),
            Some(RouteSource::Arguments) => Some(Route::Arguments),
            Some(&RouteSource::Arg0String(path)) => {
                Some(Route::Fields(RequestFields { path, ..Default::default() }))
            }
            _ => None,
        };
        let status = match probe.status {
            Some(StatusSource::Arg0Field(offset)) => Some(Status::Field(offset)),
            Some(StatusSource::Arg1) => Some(Status::SecondArgument),
            _ => None,
        };
        let file_offset = binary.offset_of(elf_address);
        Ok(Site {
            binary: binary.clone(),
            file_offset: file_offset.with_context(|| format!("`{symbol}` lies outside {}", binary.name))?,
            symbol: symbol.into(),
            single_stepped: false,
            actions: probe.actions.clone(),
            key: probe.key,
            route,
            route_is_on_stack: false,
            event_loop: 0..0,
            status,
            operands: None,
            is_on_every_request: probe.on_every_request,
        })
    }

    /// How many leading arguments the probe reads at this site.
    pub(super) fn argument_count(&self) -> usize {
        match (&self.route, self.key, self.status) {
            _ if matches!(self.actions[..], [Action::Decrypt | Action::Encrypt]) => 2,
            (Some(Route::RequestLine), ..) => 4,
            (Some(Route::Arguments), ..) => 3,
            (_, Key::Arg1, _) | (.., Some(Status::SecondArgument)) => 2,
            (None | Some(Route::Named(_)), Key::Current | Key::Suspended | Key::Thread, None) => 0,
            _ => 1,
        }
    }

    /// Moves the site forward, within `length` bytes of `elf_address`, to an instruction that the kernel
    /// emulates. If x86-64 code has none, the site stays and is marked as single-stepped, which costs more.
    pub(super) fn moved_to_emulated_instruction(self, elf_address: ElfAddress, length: u64) -> Site {
        let is_x86 = self.binary.is_x86();
        let code = self.binary.read(elf_address, length).filter(|_| is_x86);
        let distance = code.and_then(|code| {
            prologue::emulated_site(code, self.argument_count(), self.actions == [Action::Suspend])
        });
        Site {
            file_offset: FileOffset(self.file_offset.0 + distance.unwrap_or(0)),
            single_stepped: is_x86 && distance.is_none(),
            ..self
        }
    }
}
