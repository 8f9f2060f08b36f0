//! Ending early on Ctrl-C, with time to clean up or sum up.

use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

/// Set by the first Ctrl-C. The second ends the process.
#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupt {
    /// How long a wait may go without a look at the flag.
    pub const POLL: Duration = Duration::from_millis(50);

    pub fn catch() -> io::Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn check(&self) -> Result<(), Interrupted> {
        if self.0.load(Relaxed) { Err(Interrupted) } else { Ok(()) }
    }
}

/// The shell's status for a process that Ctrl-C ended.
impl From<Interrupted> for ExitCode {
    fn from(_: Interrupted) -> Self {
        Self::from(130)
    }
}
