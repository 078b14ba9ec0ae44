//! The tables that one pipeline writes.

use cupel_common::Result;
use cupel_common::config::PipelineFile;
use cupel_storage::try_par_map;
use cupel_table::{Table, set_creation_format};
use serde::{Deserialize, Serialize};

use super::open::prepare_for_writing;
use crate::context::JobContext;

/// A table that follows silver's commits. State files name it by role, so that a lake can be moved at any time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecondaryTable {
    Dlq,
    Audit,
    Runs,
}

/// One snapshot of each table.
#[derive(Clone)]
pub struct PipelineTables {
    /// The table whose commit decides a transaction: silver, or bronze for `cupel land`.
    pub target: Table,
    pub dlq: Table,
    pub runs: Table,
    pub audit: Option<Table>,
}

impl PipelineTables {
    pub fn open(context: &JobContext, config: &PipelineFile) -> Result<Self> {
        let mut tables = try_par_map(&config.table_urls()?, |url| context.open_table(config, url))?.into_iter();
        let target = prepare_for_writing(context, tables.next().expect("silver is first"), config.silver.format)?;
        let format = target.format();
        let mut tables = tables.map(|table| set_creation_format(&context.storage, table, format));
        let mut take_next = || tables.next().expect("there is a table for each URL");
        Ok(Self { target, dlq: take_next(), runs: take_next(), audit: tables.next() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Table> {
        [&self.target, &self.dlq, &self.runs].into_iter().chain(&self.audit)
    }

    pub fn get_secondary(&self, role: SecondaryTable) -> Option<&Table> {
        match role {
            SecondaryTable::Dlq => Some(&self.dlq),
            SecondaryTable::Audit => self.audit.as_ref(),
            SecondaryTable::Runs => Some(&self.runs),
        }
    }

    pub fn check_writable(&self) -> Result<()> {
        self.iter().try_for_each(|table| table.check_writable())
    }
}
