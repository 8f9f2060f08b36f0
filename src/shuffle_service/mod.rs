//! The external shuffle service of Spark 3.5 and 4: a second protocol on the same reactor.
//!
//! The loop parses frames and writes answers. Every file is touched on a disk thread, which reads a
//! stream's blocks ahead in batches as soon as the fetch has named them.
//!
//! ```
//! use blockwire::shuffle_service::{ServiceConfig, ShuffleService};
//!
//! let root = tempfile::tempdir()?;
//! let service = ShuffleService::start(ServiceConfig::new(vec![root.path().into()]))?;
//! assert_eq!(service.stats().registered_executors, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod calls;
mod ciphers;
mod config;
mod executor;
mod layer;
mod login;
mod outputs;
mod records;
mod registry;
mod server;
mod service;
mod session;
mod shared;
mod stream;

pub use config::{Cipher, ServiceConfig, ServiceError};
pub use service::ShuffleService;
pub use shared::ServiceStats;
