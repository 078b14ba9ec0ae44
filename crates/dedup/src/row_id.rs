//! Row addresses.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// The index of a staged chunk or a data file, and the index of a row in it. Within a batch, a row with a greater id
/// arrived later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct RowId(pub u64);

impl RowId {
    pub fn new(file_index: u32, row_index: u32) -> Self {
        Self(u64::from(file_index) << 32 | u64::from(row_index))
    }

    pub fn file_index(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn row_index(self) -> u32 {
        self.0 as u32
    }
}
