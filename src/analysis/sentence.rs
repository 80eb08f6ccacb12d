//! Lets a warning or a reason be an enum in the code, and a sentence in the JSON.

/// Implements `Serialize` for a type as the text that its `Display` gives.
macro_rules! serialize_as_display {
    ($reason:ty) => {
        impl serde::Serialize for $reason {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

pub(super) use serialize_as_display;
