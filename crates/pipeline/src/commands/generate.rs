//! `cupel generate`: writes a pipeline file, its history, its batches and their expected counts into one directory.

use chrono::Utc;
use cupel_common::config::PipelineFile;
use cupel_common::summary::get_serde_name;
use cupel_common::{Error, Result};
use cupel_datagen::{ExpectedBatchCounts, ExpectedCounts, Workload};
use cupel_engine::stages::generate::{GenerateStage, GenerateTask};
use cupel_engine::stages::write::SinkKind;
use cupel_storage::{display_url, join_url};
use cupel_table::{CommitOutcome, DataFile, TableCommit};
use url::Url;

use crate::context::JobContext;
use crate::key_index::merge_index_if_due;
use crate::merge::PipelinePlan;
use crate::scratch::ScratchDirectory;
use crate::state::TransactionId;
use crate::tables::PipelineTables;

const PIPELINE_FILE_NAME: &str = "pipeline.yaml";
const EXPECTED_COUNTS_FILE_NAME: &str = "truth.json";
const MAX_TASK_ROWS: u64 = 4 << 20;
const COST_BYTES_PER_ROW: u64 = 256;
const COST_BYTES_PER_FILE: u64 = 16 << 10;

/// One input file, or one range of the history. Small items share a task.
struct WorkItem {
    row_count: u64,
    /// `None` for history.
    batch_index: Option<usize>,
    task: GenerateTask,
}

pub fn generate_workload(context: &JobContext, directory: &Url, workload: &Workload) -> Result<ExpectedCounts> {
    workload.validate()?;
    let storage = &context.storage;
    if storage.list(directory, &|_, _| true)?.is_some_and(|files| !files.is_empty()) {
        let url = display_url(directory);
        return Err(Error::invalid(format!("{url} already holds files; give a new or empty directory")));
    }
    let pipeline_yaml = workload.format_pipeline_file();
    let config = PipelineFile::parse(&pipeline_yaml, PIPELINE_FILE_NAME, directory.clone(), &|_| None)?;
    let _storage_probe = ScratchDirectory::in_table(context, directory)?;
    let tables = PipelineTables::open(context, &config)?;
    let plan = PipelinePlan::new(context, &config, &tables, &[], Utc::now())?;
    let mut silver = plan.create_write_target(&config, TransactionId::NONE)?;
    if !workload.builds_index {
        silver.sink = SinkKind::Rows(None);
    }

    let stage = GenerateStage { workload: workload.clone(), silver };
    let (history_files, expected_counts) = generate_files(context, &stage, directory)?;
    let commit = TableCommit {
        description: "cupel: generate".to_owned(),
        metadata: plan.get_metadata_update(&tables.target),
        add: history_files,
        ..TableCommit::default()
    };
    if workload.history_row_count > 0 && tables.target.commit(&commit)? == CommitOutcome::Conflict {
        let url = display_url(tables.target.url());
        return Err(Error::failed(format!("another writer created {url} while this job ran; give a new directory")));
    }
    if workload.builds_index {
        merge_index_if_due(context, &plan.get_table_key(None), &tables.target, &commit.add, 0)?;
    }
    storage
        .put(&join_url(directory, EXPECTED_COUNTS_FILE_NAME), serde_json::to_vec_pretty(&expected_counts)?.into())?;
    storage.put(&join_url(directory, PIPELINE_FILE_NAME), pipeline_yaml.into())?;
    Ok(expected_counts)
}

/// Writes the batches and the history. Returns the history's data files, and the counts that runs should report.
fn generate_files(
    context: &JobContext,
    stage: &GenerateStage,
    directory: &Url,
) -> Result<(Vec<DataFile>, ExpectedCounts)> {
    let workload = &stage.workload;
    let mut items = plan_batch_items(workload, directory);
    items.extend(plan_history_items(workload));
    let batch_indexes = Vec::from_iter(items.iter().map(|item| item.batch_index));
    let outputs = context.run_stage(stage, group_into_tasks(context, items)?)?;

    let create_counts =
        |batch| ExpectedBatchCounts { date: workload.get_batch_date(batch), ..ExpectedBatchCounts::default() };
    let mut batches = Vec::from_iter((0..workload.batch_count).map(create_counts));
    let mut history_files = Vec::new();
    for (batch_index, (files, row_counts)) in batch_indexes.into_iter().zip(outputs.into_iter().flatten()) {
        history_files.extend(files);
        if let Some(batch_index) = batch_index {
            batches[batch_index].rows.add(&row_counts);
        }
    }
    Ok((history_files, ExpectedCounts { history: workload.history_row_count, batches }))
}

fn plan_batch_items(workload: &Workload, directory: &Url) -> Vec<WorkItem> {
    let extension = get_serde_name(workload.format);
    let get_first_line = |file_index: u32| {
        (u128::from(workload.batch_row_count) * u128::from(file_index) / u128::from(workload.files_per_batch)) as u64
    };
    let mut items = Vec::new();
    for batch in 0..workload.batch_count {
        let date = workload.get_batch_date(batch);
        for file_index in 0..workload.files_per_batch {
            let lines = get_first_line(file_index)..get_first_line(file_index + 1);
            if lines.is_empty() {
                continue;
            }
            let url = join_url(directory, &format!("bronze/date={date}/part-{file_index:06}.{extension}"));
            items.push(WorkItem {
                row_count: lines.end - lines.start,
                batch_index: Some(batch as usize),
                task: GenerateTask::InputFile { batch, lines, url },
            });
        }
    }
    items
}

/// Splits each day of the history into equal ranges of at most [`MAX_TASK_ROWS`].
fn plan_history_items(workload: &Workload) -> Vec<WorkItem> {
    let mut items = Vec::new();
    for day_rows in (0..workload.day_count).map(|day| workload.get_day_ordinals(day)).filter(|rows| !rows.is_empty()) {
        let day_row_count = day_rows.end - day_rows.start;
        let rows_per_item = day_row_count.div_ceil(day_row_count.div_ceil(MAX_TASK_ROWS));
        for start in day_rows.clone().step_by(rows_per_item as usize) {
            let end = day_rows.end.min(start + rows_per_item);
            items.push(WorkItem { row_count: end - start, batch_index: None, task: GenerateTask::History(start..end) });
        }
    }
    items
}

/// Returns tasks of consecutive `items`, weighted by their row count.
fn group_into_tasks(context: &JobContext, items: Vec<WorkItem>) -> Result<Vec<(u64, Vec<GenerateTask>)>> {
    let costs = Vec::from_iter(items.iter().map(|item| item.row_count * COST_BYTES_PER_ROW + COST_BYTES_PER_FILE));
    let mut remaining_items = items.into_iter();
    let mut tasks = Vec::new();
    for indexes in context.get_resource_limits()?.bin_pack(&costs, MAX_TASK_ROWS * COST_BYTES_PER_ROW) {
        let group = Vec::from_iter(remaining_items.by_ref().take(indexes.len()));
        let row_count = group.iter().map(|item| item.row_count).sum();
        tasks.push((row_count, group.into_iter().map(|item| item.task).collect()));
    }
    Ok(tasks)
}
