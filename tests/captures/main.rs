//! `decode`, `replay` and `serve --record`, run as a user runs them.
#![cfg(feature = "cli")]

#[path = "../support/mod.rs"]
mod support;

mod craft;
mod damage;
mod forms;
mod output;
mod record;
mod recordings;
mod replay;
mod scale;
mod service;
mod tool;
