//! A reason is an enum in the code, and a sentence in the JSON.

/// Makes a type's JSON the text that its `Display` gives.
macro_rules! json_is_sentence {
    ($reason:ty) => {
        impl serde::Serialize for $reason {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

pub(super) use json_is_sentence;
