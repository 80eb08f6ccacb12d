//! Defines a type for each kind of numeric id, so that one kind can't be passed for another. Files hold the
//! bare number.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl From<u32> for $name {
            fn from(number: u32) -> $name {
                $name(number)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<$name, Self::Err> {
                text.parse().map($name)
            }
        }
    )*};
}

ids! {
    /// A process's id.
    Pid;
    /// A thread's id.
    Tid;
    /// The index of a route (a class of requests) in a recording's `routes`. BPF numbers routes in another
    /// order, with a bare `u32`.
    RouteId;
    /// An event's index in a recording's `events`.
    EventId;
    /// A stack's index in a recording's `stacks`.
    StackId;
    /// A frame's index in a recording's `frames`.
    FrameId;
    /// A container's index in the `containers` of a recording's metadata.
    ContainerId;
    /// A binary's index in a recording's `binaries`.
    BinaryId;
    /// An instruction's index in a recording's `instructions`.
    InstructionId;
}

impl Pid {
    /// The id of the cachelens process.
    pub fn own() -> Pid {
        Pid(std::process::id())
    }

    /// A process's first thread has the same number as the process.
    pub fn main_thread(self) -> Tid {
        Tid(self.0)
    }

    /// The id as the key of a BPF map.
    pub fn to_key(self) -> [u8; 4] {
        self.0.to_ne_bytes()
    }
}

impl EventId {
    /// The id of the CPU time event, which capture always samples and lists first.
    pub const CPU_TIME: EventId = EventId(0);
}
