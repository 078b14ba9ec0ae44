//! Writes raw records directly to a bronze table's data files, and infers the schema of the fields that have no column.

use std::mem;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use cupel_common::arrival::build_order_array;
use cupel_common::config::{SourceConfig, SourceFormat};
use cupel_common::schema::{
    Field, FieldNaming, Type, build_arrow_schema, build_landing_fields, find_field_index, index_field_names,
};
use cupel_common::{Error, Result};
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords};
use cupel_decode::infer::InferredSchema;
use cupel_source::{ReaderSpec, SourceSplit, SplitContent, SplitStatus, create_reader, prefetch_splits, read_split};
use cupel_table::DataFile;
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use crate::oversized::OversizedRecordSink;
use crate::run_metadata::{RunMetadata, repeat_date, repeat_string, repeat_timestamp};
use crate::stage::{SourceStage, Stage, TaskContext};
use crate::write_target::WriteTarget;

#[derive(Serialize, Deserialize)]
pub struct LandStage {
    pub source: SourceConfig,
    pub reader: ReaderSpec,
    pub target: WriteTarget,
    pub run: RunMetadata,
    pub oversized_record_directory: Url,
}

#[derive(Default, Serialize, Deserialize)]
pub struct LandOutput {
    pub statuses: Vec<SplitStatus>,
    pub files: Vec<DataFile>,
    pub row_count: u64,
    /// The number of rows whose `_rescued_data` is not null, including the corrupt ones.
    pub rescued_count: u64,
    pub corrupt_count: u64,
    /// The schema of the rescued fields, or of a typed source's columns.
    pub inferred_schema: InferredSchema,
}

/// Returns `fields` without the metadata columns that landing adds.
pub fn select_data_fields(fields: &[Field]) -> Vec<Field> {
    let metadata_fields = build_landing_fields();
    fields.iter().filter(|field| find_field_index(&metadata_fields, &field.name).is_none()).cloned().collect()
}

impl SourceStage for LandStage {
    const WRITES_DATA_FILES: bool = true;

    fn take_statuses(output: &mut LandOutput) -> Vec<SplitStatus> {
        mem::take(&mut output.statuses)
    }
}

impl Stage for LandStage {
    const NAME: &str = "land";
    type Task = Vec<SourceSplit>;
    type Output = LandOutput;

    fn run(&self, mut splits: Vec<SourceSplit>, context: &TaskContext<'_>) -> Result<LandOutput> {
        let data_fields = select_data_fields(&self.target.descriptor.fields);
        let mut decoder = Decoder::for_landing(&data_fields, &self.source)?;
        let builder = BronzeBatchBuilder::new(self, data_fields)?;
        let reader = create_reader(&self.reader)?;
        let report_progress = |weight, row_count| context.services.report_progress(weight, row_count);
        let mut output = LandOutput::default();
        splits.retain(|split| matches!(split.content, SplitContent::Records(_)));
        output.files = self.target.write_files(context, |writer| {
            for prefetched in prefetch_splits(&*reader, &splits, context.storage, context.memory_limit_bytes) {
                let (split, storage) = prefetched?;
                let write_batch = |decoded, raw_records: &dyn RawRecords| {
                    writer.write(&builder.build_batch(decoded, raw_records, split, &mut output)?)
                };
                let mut sink =
                    OversizedRecordSink::new(context.storage, Some(&self.oversized_record_directory), write_batch);
                let status = read_split(&*reader, split, &storage, &mut decoder, &report_progress, &mut sink)?;
                output.statuses.push(status);
            }
            Ok(())
        })?;
        output.inferred_schema = decoder.typed_schema().clone().with_missing_fields(output.inferred_schema);
        Ok(output)
    }
}

/// Converts decoded batches to the bronze table's schema.
struct BronzeBatchBuilder<'a> {
    stage: &'a LandStage,
    schema: SchemaRef,
    /// The hash of the data fields, which is stored in each row.
    schema_hash: String,
    /// For each field of `schema`, its index in the data fields followed by [`landing_fields`].
    projection: Vec<usize>,
}

impl<'a> BronzeBatchBuilder<'a> {
    fn new(stage: &'a LandStage, data_fields: Vec<Field>) -> Result<Self> {
        let table_fields = &stage.target.descriptor.fields;
        let schema_hash = format!("{:016x}", xxh3_64(Type::Struct(data_fields.clone()).to_string().as_bytes()));
        let filled_fields = [data_fields, build_landing_fields().into()].concat();
        let filled_names = index_field_names(&filled_fields);
        let find_index = |field: &Field| {
            filled_names
                .find(&field.name)
                .ok_or_else(|| Error::failed(format!("landing has no value for the table's column `{}`", field.name)))
        };
        let projection = table_fields.iter().map(find_index).collect::<Result<_>>()?;
        Ok(Self { stage, schema: build_arrow_schema(table_fields, FieldNaming::Logical), schema_hash, projection })
    }

    /// Returns the rows of `decoded` with their metadata columns, and adds their counts and rescued fields to `output`.
    fn build_batch(
        &self,
        decoded: DecodedBatch,
        raw_records: &dyn RawRecords,
        split: &SourceSplit,
        output: &mut LandOutput,
    ) -> Result<RecordBatch> {
        let LandStage { source, run, .. } = self.stage;
        let rescued_data = decoded.rescue_corrupt_records(raw_records)?;
        let row_count = rescued_data.len();
        for json in decoded.rescued.as_string::<i32>().iter().flatten() {
            output.inferred_schema.observe(json, source.format == SourceFormat::Csv);
        }
        output.row_count += row_count as u64;
        output.rescued_count += (row_count - rescued_data.null_count()) as u64;
        output.corrupt_count += decoded.errors.len() as u64;
        let mut columns = decoded.columns;
        columns.extend([
            rescued_data,
            repeat_timestamp(run.now, row_count),
            repeat_string(Some(&run.run_id), row_count),
            repeat_string(Some(&self.schema_hash), row_count),
            build_order_array((0..row_count).map(|row| split.compute_order(raw_records.offset(row)))),
            repeat_date(run.date, row_count),
        ]);
        let projected_columns = self.projection.iter().map(|&index| columns[index].clone()).collect();
        Ok(RecordBatch::try_new(self.schema.clone(), projected_columns)?)
    }
}
