//! Submits jobs to an embedded cluster.

use std::future::pending;

use arrow::ipc::reader::StreamReader;
use arrow::json::ArrayWriter;
use cupel::Connection;
use cupel_common::Result;
use cupel_common::config::{PipelineFile, SourceConfig, SourceFormat, TableFormat};
use cupel_common::dlq::DlqPredicate;
use cupel_common::evolution::Migration;
use cupel_common::options::{EraseOptions, MaintainOptions, RollbackOptions, RunOptions, SchemaOptions, SqlOptions};
use cupel_common::summary::{
    EraseResult, LandResult, MaintainResult, QueryResult, ReplayCounts, ReplayReport, RollbackResult, RunReport,
    RunSummary, VerifyResult,
};
use cupel_executor::STACK_BYTES;
use cupel_proto::request::{Command, Event, Job, Request};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Builder;

use super::config::{create_run_options, format_pipeline_file};
use super::lake::TestLake;

/// The core count and the memory limit of the embedded cluster's one executor.
const EXECUTOR_RESOURCES: (u32, u64) = (2, 512 << 20);

fn to_strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}

impl TestLake {
    /// Runs `job` on a new embedded cluster, as a `cupel` process does. `on_rows` receives the rows of a query.
    pub fn submit_job<T: DeserializeOwned>(&self, job: Job, mut on_rows: impl FnMut(&[u8])) -> Result<T> {
        let request = Request {
            job,
            memory_limit_bytes: self.memory_limit_bytes,
            execution_options: self.execution_options,
            is_detached: false,
        };
        let on_event = |event| match event {
            Event::Warning(text) => self.warnings.lock().unwrap().push(text),
            Event::Rows(stream) => on_rows(&stream),
            _ => {}
        };
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_stack_size(STACK_BYTES).enable_all().build().unwrap();
        let result = runtime.block_on(async {
            let connection = Connection::embedded(self.storage.clone(), &[EXECUTOR_RESOURCES]).await?;
            connection.submit_job(&request, on_event, pending()).await
        });
        Ok(serde_json::from_value(result?).unwrap())
    }

    pub fn create_job(&self, command: Command) -> Result<Job> {
        let config = PipelineFile::parse(
            &format_pipeline_file(&self.config_overrides),
            "pipeline.yaml",
            self.root.clone(),
            &|_| None,
        )?;
        Ok(self.build_pipeline_job(config, command))
    }

    fn build_pipeline_job(&self, mut config: PipelineFile, command: Command) -> Job {
        if self.table_format != TableFormat::Delta {
            config.pipeline.silver.format = Some(self.table_format);
        }
        Job::Pipeline(Box::new(config), command)
    }

    pub fn run_command<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        self.submit_job(self.create_job(command)?, |_| ())
    }

    pub fn try_run_pipeline(&self, options: RunOptions) -> Result<RunSummary> {
        self.run_command(Command::Run(options)).map(|report: RunReport| report.summary)
    }

    pub fn run_pipeline(&self) -> RunSummary {
        self.try_run_pipeline(create_run_options()).unwrap()
    }

    pub fn replay_dlq(&self, fixes: &[&str]) -> Result<ReplayCounts> {
        let command = Command::Replay { predicate: DlqPredicate::default(), fixes: to_strings(fixes), dry_run: false };
        self.run_command(command).map(|report: ReplayReport| report.counts)
    }

    pub fn apply_schema(&self, drops: &[&str], backfills: &[&str]) -> Result<Migration> {
        let options =
            SchemaOptions { drops: to_strings(drops), backfills: to_strings(backfills), ..SchemaOptions::default() };
        self.run_command(Command::Schema(options))
    }

    /// Lands the files of the directory `bronze` in the table `landed`.
    pub fn land_files(&self, format: SourceFormat) -> Result<LandResult> {
        let source = SourceConfig::new("bronze", format);
        let config = PipelineFile::for_command("land", "land", source, "landed", self.root.clone())?;
        self.submit_job(self.build_pipeline_job(config, Command::Land(create_run_options().date)), |_| ())
    }

    pub fn maintain_tables(&self, options: MaintainOptions) -> Result<Vec<MaintainResult>> {
        self.run_command(Command::Maintain(options))
    }

    pub fn erase_value(&self, column: &str, value: impl ToString, purge: bool) -> Result<EraseResult> {
        let values = vec![value.to_string()];
        self.run_command(Command::Erase(EraseOptions {
            column: column.to_owned(),
            values,
            purge,
            ..EraseOptions::default()
        }))
    }

    pub fn roll_back_run(&self, run_id: &str) -> Result<RollbackResult> {
        self.run_command(Command::Rollback(RollbackOptions { run_id: run_id.to_owned(), ..RollbackOptions::default() }))
    }

    pub fn verify_tables(&self) -> VerifyResult {
        self.run_command(Command::Verify).unwrap()
    }

    /// Returns the query's statistics, and its rows as JSON objects.
    pub fn run_query(&self, options: SqlOptions) -> Result<(QueryResult, Vec<Value>)> {
        let mut writer = ArrayWriter::new(Vec::new());
        let result = self.submit_job(self.create_job(Command::Sql(options))?, |stream| {
            for batch in StreamReader::try_new(stream, None).unwrap() {
                writer.write(&batch.unwrap()).unwrap();
            }
        })?;
        writer.finish()?;
        Ok((result, serde_json::from_slice(&writer.into_inner())?))
    }
}
