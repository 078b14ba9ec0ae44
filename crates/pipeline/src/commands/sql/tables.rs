//! Opens the tables that a query can refer to.

use std::collections::HashSet;

use cupel_common::config::PipelineFile;
use cupel_common::options::{SqlOptions, TimeTravel};
use cupel_common::text::normalize_name;
use cupel_common::{Error, Result};
use cupel_engine::query::{RegisteredTable, list_identifiers};
use cupel_storage::try_par_map;
use cupel_table::{TableDescriptor, TableFormat, set_creation_format};
use url::Url;

use crate::commands::history::travel_in_time;
use crate::context::JobContext;
use crate::dlq::plan_dlq_metadata;
use crate::merge::PipelinePlan;
use crate::reporting::plan_runs_metadata;

#[derive(Clone, Copy)]
enum QueryTable<'a> {
    Silver,
    Dlq,
    Runs,
    Audit(&'a Url),
    /// A table that `--table` gives.
    External {
        name: &'a str,
        url: &'a Url,
    },
}

impl<'a> QueryTable<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Silver => "silver",
            Self::Dlq => "dlq",
            Self::Runs => "runs",
            Self::Audit(_) => "audit",
            Self::External { name, .. } => name,
        }
    }

    /// A table of the pipeline that does not exist yet has its future columns, and no rows.
    fn open(
        self,
        context: &JobContext,
        config: &PipelineFile,
        time_travel: Option<TimeTravel>,
    ) -> Result<RegisteredTable> {
        let url = match self {
            Self::Silver => config.silver_url()?,
            Self::Dlq => config.dlq_url()?,
            Self::Runs => config.runs_url()?,
            Self::Audit(url) | Self::External { url, .. } => url.clone(),
        };
        let mut table = context.open_table(config, &url)?;
        if let (Self::Silver, Some(target)) = (self, time_travel) {
            table = travel_in_time(&table, target)?;
        }
        let table = set_creation_format(&context.storage, table, config.silver.format.unwrap_or(TableFormat::Delta));
        let descriptor = match (self, table.exists()) {
            (Self::Silver | Self::Audit(_), false) => {
                TableDescriptor::new(&url, &PipelinePlan::plan_silver_metadata(config, &table)?)?
            }
            (Self::Dlq, false) => TableDescriptor::new(&url, &plan_dlq_metadata(&table)?)?,
            (Self::Runs, false) => TableDescriptor::new(&url, &plan_runs_metadata(&table)?)?,
            (Self::External { .. }, _) | (_, true) => table.require_descriptor()?,
        };
        Ok(RegisteredTable { name: self.name().to_owned(), descriptor, files: table.list_files()? })
    }
}

/// Returns the tables whose names occur in `options.query`.
pub fn open_query_tables(
    context: &JobContext,
    config: &PipelineFile,
    options: &SqlOptions,
) -> Result<Vec<RegisteredTable>> {
    let mut tables = vec![QueryTable::Silver, QueryTable::Dlq, QueryTable::Runs];
    tables.extend(options.tables.iter().map(|(name, url)| QueryTable::External { name, url }));
    let audit_url = config.audit_url()?;
    // `--table audit=PATH` takes precedence.
    if options.tables.iter().all(|(name, _)| normalize_name(name) != "audit") {
        tables.extend(audit_url.as_ref().map(QueryTable::Audit));
    }
    let mut seen_names = HashSet::new();
    for table in &tables {
        if !seen_names.insert(normalize_name(table.name())) {
            return Err(Error::invalid(format!("--table: there already is a table named `{}`", table.name())));
        }
    }
    let identifiers = list_identifiers(&options.query);
    tables.retain(|table| identifiers.contains(&normalize_name(table.name())));
    try_par_map(&tables, |table| table.open(context, config, options.time_travel))
}

/// Returns the pipeline's tables, with an empty silver that has `silver_descriptor`.
pub fn open_tables_for_check(
    context: &JobContext,
    config: &PipelineFile,
    silver_descriptor: &TableDescriptor,
) -> Result<Vec<RegisteredTable>> {
    let mut tables = try_par_map(&[QueryTable::Dlq, QueryTable::Runs], |table| table.open(context, config, None))?;
    let name = QueryTable::Silver.name().to_owned();
    tables.push(RegisteredTable { name, descriptor: silver_descriptor.clone(), files: Vec::new() });
    Ok(tables)
}
