//! The `dialect` key.

use serde::{Deserialize, Serialize};

/// The dialect of a pipeline's rules, expressions and queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Dialect {
    #[default]
    DataFusion,
    /// Spark 4, in ANSI mode and UTC.
    Spark,
}

impl Dialect {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn quote_identifier(self, name: &str) -> String {
        match self {
            Self::DataFusion => format!("\"{}\"", name.replace('"', "\"\"")),
            Self::Spark => format!("`{}`", name.replace('`', "``")),
        }
    }
}
