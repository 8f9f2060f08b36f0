//! Progress bars. They are drawn on standard error, and only if that is a terminal.

use std::time::Duration;

use blockwire::{Error, Promise};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const REFRESH: Duration = Duration::from_millis(200);

/// A count of bytes, which clears itself when it is dropped.
pub fn bytes_bar(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => {
            (ProgressBar::new(total), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        }
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Waits for a transfer, and shows `bytes_so_far` if it takes more than a moment.
pub fn wait_showing<T>(
    mut transfer: Promise<T, Error>,
    total: Option<u64>,
    mut bytes_so_far: impl FnMut() -> anyhow::Result<u64>,
) -> anyhow::Result<T> {
    let bar = bytes_bar(total);
    loop {
        transfer = match transfer.wait_timeout(REFRESH) {
            Ok(outcome) => return Ok(outcome?),
            Err(unsettled) => unsettled,
        };
        bar.set_position(bytes_so_far()?);
    }
}
