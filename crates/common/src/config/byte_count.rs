//! Sizes with a unit.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// A size such as `256MiB`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ByteCount(pub u64);

impl TryFrom<String> for ByteCount {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse::<ByteSize>().map(|size| Self(size.0)).map_err(|_| format!("`{text}` is not a size such as 256MiB"))
    }
}

impl From<ByteCount> for String {
    fn from(size: ByteCount) -> Self {
        size.0.to_string()
    }
}
