//! Exposes a table snapshot to DataFusion.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_table::{DataFile, OPEN_COST_BYTES, TableDescriptor};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::pruning::{ScanPruner, build_pruning_filter};
use super::scan::{DataFileSplit, ScanExec, ScanSpec};

const MAX_SPLIT_BYTES: u64 = 64 << 20;
/// Applies if a file has no row count.
const ESTIMATED_BYTES_PER_ROW: u64 = 32;

/// Divides splits of the given sizes into consecutive groups, one for each task.
pub type BinPacker = Arc<dyn Fn(&[u64]) -> Vec<Range<usize>> + Send + Sync>;

/// A table that a query may name.
pub struct RegisteredTable {
    pub name: String,
    pub descriptor: TableDescriptor,
    pub files: Vec<DataFile>,
}

pub struct SnapshotTableProvider {
    table: RegisteredTable,
    schema: SchemaRef,
    bin_packer: BinPacker,
}

impl fmt::Debug for SnapshotTableProvider {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.table.name)
    }
}

impl SnapshotTableProvider {
    pub fn new(table: RegisteredTable, bin_packer: BinPacker) -> Self {
        Self { schema: build_arrow_schema(&table.descriptor.fields, FieldNaming::Logical), table, bin_packer }
    }

    /// Returns the splits of each partition of a scan of `files`. There is at least one partition.
    fn plan_partitions(&self, files: &[&DataFile]) -> Vec<Vec<DataFileSplit>> {
        let mut splits = Vec::new();
        for file in files {
            let split_count = file.size.div_ceil(MAX_SPLIT_BYTES).max(1);
            let split_bytes = file.size.div_ceil(split_count).max(1);
            for start in (0..file.size).step_by(split_bytes as usize) {
                let bytes = start..file.size.min(start + split_bytes);
                splits.push(DataFileSplit { file: file.without_statistics(), bytes });
            }
        }
        let costs = Vec::from_iter(splits.iter().map(|split| split.bytes.end - split.bytes.start + OPEN_COST_BYTES));
        let mut partitions = Vec::from_iter((self.bin_packer)(&costs).into_iter().map(|group| splits[group].to_vec()));
        if partitions.is_empty() {
            partitions.push(Vec::new());
        }
        partitions
    }
}

#[async_trait]
impl TableProvider for SnapshotTableProvider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let RegisteredTable { name, descriptor, files } = &self.table;
        let pruning_filter = build_pruning_filter(filters, &self.schema);
        let scanned_files = match &pruning_filter {
            Some(filter) => ScanPruner::new(filter, descriptor)?.prune_files(files, descriptor)?,
            None => files.iter().collect(),
        };
        let row_count = estimate_row_count(&scanned_files);
        let spec = ScanSpec {
            label: format!("{name}, {} of {} files", scanned_files.len(), files.len()),
            descriptor: descriptor.clone(),
            columns: projection.map_or_else(|| descriptor.list_column_indexes(), <[usize]>::to_vec),
            pruning_filter,
            runtime_filter: None,
            row_count: if filters.is_empty() { row_count } else { row_count.to_inexact() },
        };
        ScanExec::from_splits(spec, &self.plan_partitions(&scanned_files))
    }
}

fn estimate_row_count(files: &[&DataFile]) -> Precision<usize> {
    match files.iter().map(|file| file.live_row_count()).sum::<Option<u64>>() {
        Some(row_count) => Precision::Exact(row_count as usize),
        None => Precision::Inexact(files.iter().map(|file| (file.size / ESTIMATED_BYTES_PER_ROW) as usize).sum()),
    }
}

/// Makes each scan of `generate_series` that reads no column, as for `count(*)`, read all columns. DataFusion's
/// serialization loses the empty projection.
pub fn widen_empty_series_scans(plan: LogicalPlan) -> Result<LogicalPlan> {
    let widen_scan = |node: LogicalPlan| match node {
        LogicalPlan::TableScan(scan)
            if scan.projected_schema.fields().is_empty()
                && !source_as_provider(&scan.source)?.is::<SnapshotTableProvider>() =>
        {
            let full_scan = LogicalPlanBuilder::scan(scan.table_name, scan.source, None)?;
            full_scan.project(Vec::<Expr>::new())?.build().map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(widen_scan)?.data)
}
