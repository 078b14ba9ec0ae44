//! Identifies one attempt at a pipeline's transaction.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The transaction's sequence number times 2^32, plus a random number that tells its attempts apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TransactionId(pub i64);

impl TransactionId {
    /// Names files that belong to no transaction. None has its sequence number, so no cleanup deletes them.
    pub const NONE: Self = Self(0);

    pub fn generate_after(previous: Option<Self>) -> Self {
        Self((previous.map_or(0, Self::sequence_number) + 1) << 32 | i64::from(rand::random::<u32>()))
    }

    pub fn sequence_number(self) -> i64 {
        self.0 >> 32
    }

    pub fn parse(text: &str) -> Option<Self> {
        i64::from_str_radix(text, 16).ok().map(Self)
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}
