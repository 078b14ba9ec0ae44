//! `cupel offsets`: shows and moves the offsets that a pipeline has stored for its Kafka topic.

use cupel_common::config::{OffsetSpec, PipelineFile};
use cupel_common::summary::{OffsetReset, PartitionOffsets, RunStatus, RunSummary};
use cupel_common::{Error, Result};
use cupel_source::KafkaSource;

use crate::context::JobContext;
use crate::merge::PipelinePlan;
use crate::state::{Outbox, RunRecord};
use crate::transaction::{Transaction, TransactionOptions, run_transaction};

pub fn show_offsets(context: &JobContext, config: &PipelineFile) -> Result<Vec<PartitionOffsets>> {
    require_kafka_source(config)?;
    let options = TransactionOptions { dry_run: true, ..TransactionOptions::default() };
    run_transaction(context, config, options, |transaction| {
        KafkaSource::new(context.create_source_context(config, &transaction.state.directory))
            .list_offsets(&transaction.previous.source)
    })
}

/// It is a transaction of the pipeline, so a concurrent run either precedes it or starts from the new offsets.
pub fn reset_offsets(context: &JobContext, config: &PipelineFile, target: OffsetSpec) -> Result<Vec<OffsetReset>> {
    require_kafka_source(config)?;
    run_transaction(context, config, TransactionOptions::default(), |transaction| {
        let mut checkpoint = transaction.create_next_checkpoint();
        let state_directory = transaction.state.directory.clone();
        let source = KafkaSource::new(context.create_source_context(config, &state_directory));
        let resets = source.reset_offsets(&mut checkpoint.source, target)?;
        let metadata = match transaction.tables.target.exists() {
            true => None,
            false => {
                Some(PipelinePlan::new(context, config, &transaction.tables, &[], transaction.start_time)?.metadata)
            }
        };
        let outbox = Outbox { run: Some(create_run_record(transaction, resets.clone())), ..Outbox::default() };
        transaction.commit_without_rows(metadata, checkpoint, outbox)?;
        source.publish_offsets(&transaction.previous.source)?;
        Ok(resets)
    })
}

fn require_kafka_source(config: &PipelineFile) -> Result<()> {
    if !config.source.is_kafka() {
        return Err(Error::invalid("only a Kafka source has offsets, and source.path is not a kafka:// URL"));
    }
    Ok(())
}

fn create_run_record(transaction: &Transaction<'_>, offset_resets: Vec<OffsetReset>) -> RunRecord {
    let summary = RunSummary {
        pipeline: transaction.config.name.clone(),
        run_id: format!("offsets-reset-{}", transaction.context.run_id),
        processing_date: transaction.start_time.date_naive(),
        status: RunStatus::Committed,
        offset_resets,
        ..RunSummary::default()
    };
    RunRecord { summary, version: transaction.config.version.clone(), files: Vec::new(), unseen_fields: Vec::new() }
}
