//! Tests that run the real binary on a project in a temporary folder.

/// Compares text with `snapshots/NAME.snap`.
macro_rules! assert_snapshot {
    ($name:expr, $text:expr) => {
        insta::with_settings!({
            snapshot_path => concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots"),
            prepend_module_to_snapshot => false,
            omit_expression => true,
        }, { insta::assert_snapshot!($name, $text) })
    };
}

mod project;

mod cache;
mod commands;
mod compare;
mod examples;
mod faults;
mod init;
mod input;
mod recipe;
mod review;
mod tflite;
