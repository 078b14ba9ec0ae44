//! `cupel check`: finds every mistake that can be found without reading any input.

use chrono::Utc;
use cupel_common::Result;
use cupel_common::config::{PipelineFile, is_catalog_url, resolve_url};
use cupel_common::summary::CheckResult;

use super::schema::check_consumers;
use crate::context::JobContext;
use crate::merge::PipelinePlan;
use crate::transaction::{TransactionOptions, run_transaction};

pub fn check_pipeline(context: &JobContext, config: &PipelineFile) -> Result<CheckResult> {
    let options = TransactionOptions { dry_run: true, accepts_lost_state: true };
    run_transaction(context, config, options, |transaction| {
        let silver = &transaction.tables.target;
        let plan = PipelinePlan::new(context, config, &transaction.tables, &[], Utc::now())?;
        plan.check_expressions(config, silver, &transaction.previous)?;
        match resolve_url(&config.base_url, &config.source.path)? {
            url if is_catalog_url(&url) => drop(context.open_table(config, &url)?),
            url => context.storage.allowed_roots().check_allowed(&url)?,
        }
        silver.check_file_formats()?;
        check_consumers(context, config, &plan.descriptor)?;
        Ok(CheckResult {
            pipeline: config.name.clone(),
            columns: config.columns.len(),
            rules: plan.spec.rules.len(),
            silver_version: silver.version(),
        })
    })
}
