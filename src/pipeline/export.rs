//! The export stage: writes the network, the snapshot and the report, or compares the snapshot.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use super::{Verdict, guard};
use crate::config::Pipeline;
use crate::error::{Error, InFile, Result};
use crate::output::{NetworkFiles, Transaction};
use crate::report::diff::Diff;
use crate::report::snapshot::{self, Snapshot};
use crate::report::{Account, html};

/// The inner error says that the snapshot is missing or damaged, which a run puts right.
pub fn earlier_snapshot(pipeline: &Pipeline) -> Result<Result<Snapshot>> {
    let path = &pipeline.export.snapshot;
    let name = path.display().to_string();
    match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Ok(Err(Error::new(format!("the snapshot {name} is missing"))
                .with_help(format!("`quantline run {}` writes it; commit it", pipeline.file.display()))))
        }
        read => {
            let content = read.in_file(path)?;
            snapshot::refuse_newer(&content, &name)?;
            Ok(Snapshot::parse(&content, &name))
        }
    }
}

pub fn compare(pipeline: &Pipeline, account: &Account) -> Result<Verdict> {
    let snapshot = Snapshot::of(account)?;
    Ok(match earlier_snapshot(pipeline)? {
        Ok(earlier) if snapshot.matches(&earlier) => Verdict::Matches,
        Ok(earlier) => Verdict::Differs(Diff::between(&earlier, &snapshot)),
        Err(fault) => Verdict::Unrecorded(fault),
    })
}

pub fn write(pipeline: &Pipeline, account: &Account, files: &NetworkFiles, inputs: &[PathBuf]) -> Result<Verdict> {
    let (export, snapshot) = (&pipeline.export, Snapshot::of(account)?);
    let mut transaction = Transaction::begin(&guard::outputs(pipeline).map(|(_, path)| path).collect::<Vec<_>>())?;
    let network_changed = files.stage(&mut transaction, &export.path, inputs)?;
    if let Some(path) = &export.report {
        let title = pipeline.network.file_name().unwrap_or_default().to_string_lossy();
        transaction.stage(path, &[html::page(&title, account).into()])?;
    }
    // Read under the transaction's lock, so that it is the snapshot of the network being replaced.
    // It is renamed last: if a kill comes between the renames, `check` fails until the next run.
    let earlier = earlier_snapshot(pipeline)?.ok();
    let snapshot_changed = !earlier.as_ref().is_some_and(|earlier| snapshot.matches(earlier));
    if snapshot_changed {
        transaction.stage(&export.snapshot, &[snapshot.text(earlier.as_ref()).into()])?;
    }
    transaction.commit()?;
    Ok(Verdict::Written { network_changed, snapshot_changed })
}
