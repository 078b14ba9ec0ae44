//! The generated code is committed, so that a build needs no protoc. This test regenerates it if it is out of date.

use std::fs;

const GENERATED_PATH: &str = "src/generated.rs";

#[test]
fn generated_code_matches_the_proto_file() {
    let output_directory = tempfile::tempdir().unwrap();
    let descriptors = protox::compile(["cupel.proto"], ["."]).unwrap();
    tonic_prost_build::configure()
        .out_dir(output_directory.path())
        .bytes(".cupel.JobEvent.rows")
        .emit_rerun_if_changed(false)
        .compile_fds(descriptors)
        .unwrap();
    let expected = fs::read_to_string(output_directory.path().join("cupel.rs")).unwrap();
    if fs::read_to_string(GENERATED_PATH).unwrap() != expected {
        fs::write(GENERATED_PATH, expected).unwrap();
        panic!("{GENERATED_PATH} was out of date, and has been rewritten; commit it");
    }
}
