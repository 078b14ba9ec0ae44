//! The Prometheus metrics that accumulate as jobs, stages and runs end.

use std::sync::atomic::AtomicU64;

use chrono::Utc;
use cupel_common::summary::{DlqSummary, JobState, JobStatus, RunStatus, RunSummary, get_serde_name};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

const FIRST_BUCKET_SECONDS: f64 = 0.01;
const BUCKET_GROWTH_FACTOR: f64 = 4.0;
const BUCKET_COUNT: u16 = 9;

type Labels = Vec<(&'static str, String)>;
type CounterFamily = Family<Labels, Counter>;
type GaugeFamily = Family<Labels, Gauge<f64, AtomicU64>>;

pub struct Metrics {
    ended_jobs: CounterFamily,
    runs: CounterFamily,
    rows: CounterFamily,
    probed_keys: CounterFamily,
    false_positives: CounterFamily,
    quarantine_rate: GaugeFamily,
    kafka_lag: GaugeFamily,
    last_commit_timestamp: GaugeFamily,
    pending_dlq_records: GaugeFamily,
    overdue_dlq_records: GaugeFamily,
    stage_seconds: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let metrics = Self {
            ended_jobs: Family::default(),
            runs: Family::default(),
            rows: Family::default(),
            probed_keys: Family::default(),
            false_positives: Family::default(),
            quarantine_rate: Family::default(),
            kafka_lag: Family::default(),
            last_commit_timestamp: Family::default(),
            pending_dlq_records: Family::default(),
            overdue_dlq_records: Family::default(),
            stage_seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(FIRST_BUCKET_SECONDS, BUCKET_GROWTH_FACTOR, BUCKET_COUNT))
            }),
        };
        // Prometheus computes no increase for a counter whose first sample is 1, so each starts at 0.
        for state in [JobState::Done, JobState::Failed, JobState::Cancelled] {
            metrics.ended_jobs.get_or_create(&build_state_labels(state)).inc_by(0);
        }
        metrics
    }

    pub fn record_job_end(&self, state: JobState) {
        self.ended_jobs.get_or_create(&build_state_labels(state)).inc();
    }

    pub fn record_stage_duration(&self, stage_name: &str, seconds: f64) {
        self.stage_seconds.get_or_create(&vec![("step", stage_name.to_owned())]).observe(seconds);
    }

    pub fn record_run(&self, run: &RunSummary) {
        let pipeline_labels = build_pipeline_labels(&run.pipeline);
        let mut run_labels = pipeline_labels.clone();
        run_labels.extend([("status", get_serde_name(run.status)), ("alert", get_serde_name(run.alert))]);
        self.runs.get_or_create(&run_labels).inc();
        if matches!(run.status, RunStatus::Committed | RunStatus::Aborted) {
            self.quarantine_rate.get_or_create(&pipeline_labels).set(run.quarantine_rate);
        }
        if let Some(lag) = run.lag {
            self.kafka_lag.get_or_create(&pipeline_labels).set(lag as f64);
        }
        if run.status == RunStatus::Committed {
            for (outcome, row_count) in run.rows.list_outcomes() {
                let mut outcome_labels = pipeline_labels.clone();
                outcome_labels.push(("outcome", outcome.replace(' ', "_")));
                self.rows.get_or_create(&outcome_labels).inc_by(row_count);
            }
            self.probed_keys.get_or_create(&pipeline_labels).inc_by(run.bloom.probed);
            self.false_positives.get_or_create(&pipeline_labels).inc_by(run.bloom.false_positives);
            self.last_commit_timestamp.get_or_create(&pipeline_labels).set(Utc::now().timestamp() as f64);
        }
    }

    pub fn record_dlq_backlog(&self, pipeline_name: &str, summary: &DlqSummary) {
        let labels = build_pipeline_labels(pipeline_name);
        self.pending_dlq_records.get_or_create(&labels).set(summary.pending as f64);
        self.overdue_dlq_records.get_or_create(&labels).set(summary.past_sla as f64);
    }

    /// Adds these metrics to `registry`, with a gauge of the unfinished ones among `jobs`.
    pub fn register_families(&self, registry: &mut Registry, jobs: &[JobStatus]) {
        let unfinished_jobs = GaugeFamily::default();
        for job_state in [JobState::Queued, JobState::Running] {
            let job_count = count_jobs_in_state(jobs, job_state);
            unfinished_jobs.get_or_create(&build_state_labels(job_state)).set(job_count as f64);
        }
        for (name, help, family) in [
            ("jobs", "Unfinished jobs by state", &unfinished_jobs),
            ("quarantine_rate", "Fraction of the last run's records that were invalid", &self.quarantine_rate),
            ("kafka_lag_offsets", "Unread offsets of the topic, as of the pipeline's last run", &self.kafka_lag),
            ("last_commit_timestamp_seconds", "Unix time of the last run's commit", &self.last_commit_timestamp),
            ("dlq_pending_letters", "Pending dead letters, as of the pipeline's last job", &self.pending_dlq_records),
            ("dlq_overdue_letters", "Pending dead letters older than replay_sla_hours", &self.overdue_dlq_records),
        ] {
            registry.register(name, help, family.clone());
        }
        for (name, help, family) in [
            ("jobs_ended", "Ended jobs by final state", &self.ended_jobs),
            ("runs", "Runs by status and alert level", &self.runs),
            ("rows", "Records of committed runs by outcome", &self.rows),
            ("filter_probed_keys", "Stored keys tested against a batch's Bloom filter", &self.probed_keys),
            ("filter_false_positives", "Probed keys that matched but were not in the batch", &self.false_positives),
        ] {
            registry.register(name, help, family.clone());
        }
        registry.register("step_seconds", "Duration of each stage", self.stage_seconds.clone());
    }
}

pub fn count_jobs_in_state(jobs: &[JobStatus], state: JobState) -> usize {
    jobs.iter().filter(|job| job.state == state).count()
}

fn build_state_labels(state: JobState) -> Labels {
    vec![("state", get_serde_name(state))]
}

/// The encoder does not escape label values, so the characters that would need escaping are replaced.
fn build_pipeline_labels(pipeline_name: &str) -> Labels {
    let needs_escape = |character: char| character.is_control() || matches!(character, '"' | '\\');
    vec![("pipeline", pipeline_name.replace(needs_escape, "_"))]
}
