//! Benchmarks of the JSON Lines and CSV decoders: `cargo bench --bench decode`.

use std::io::Cursor;
use std::sync::Arc;

use cupel_common::config::{PipelineFile, SourceFormat};
use cupel_common::summary::RowCounts;
use cupel_datagen::Workload;
use cupel_decode::decoder::{DecodedBatch, Decoder, RawRecords, SplitRange, TextFile};
use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};

fn main() {
    divan::main();
}

fn generate_text(workload: &Workload) -> Arc<[u8]> {
    let mut text =
        if workload.format == SourceFormat::Csv { workload.format_csv_header().into_bytes() } else { Vec::new() };
    workload.write_batch_text(0, 0..workload.batch_row_count, &mut text, &mut RowCounts::default());
    text.into()
}

#[divan::bench(args = [SourceFormat::Jsonl, SourceFormat::Csv], sample_count = 20)]
fn decode_text(bencher: Bencher, format: SourceFormat) {
    let workload = Workload { format, ..Workload::default() };
    let text = generate_text(&workload);
    let config =
        PipelineFile::parse(&workload.format_pipeline_file(), "", "file:///".parse().unwrap(), &|_| None).unwrap();
    let mut decoder = Decoder::new(&config.columns, |_| true, &config.source).unwrap();
    let file = TextFile {
        open: &|_| Ok(Box::new(Cursor::new(text.clone()))),
        size: text.len() as u64,
        wrap_decompressor: |reader| reader,
    };
    let split = SplitRange::new(0..file.size);
    let mut discard_batch = |_: DecodedBatch, _: &dyn RawRecords| Ok(());
    let bencher = bencher.counter(BytesCount::new(file.size)).counter(ItemsCount::new(workload.batch_row_count));
    bencher.bench_local(|| decoder.read_text(&file, &split, &mut discard_batch).unwrap());
}
