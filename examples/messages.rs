//! The connection manager alone, carrying an engine's own messages.
//!
//!     cargo run --example messages

use blockwire::{ConnectionManager, NetConfig, NetError};

fn main() -> Result<(), NetError> {
    let worker = ConnectionManager::start(NetConfig::default())?;
    worker.on_receive_message(|request| {
        let number: u32 = str::from_utf8(&request.body)?.parse()?;
        Ok(u64::from(number).pow(2).to_string())
    });

    let driver = ConnectionManager::start(NetConfig::default())?;
    let tasks = ["3", "12", "twelve"];
    let statuses = tasks.map(|task| driver.send_message_reliably(worker.id(), task));
    for (task, status) in tasks.into_iter().zip(statuses) {
        match status.wait() {
            Ok(square) => println!("{task} squared is {}", String::from_utf8_lossy(&square)),
            Err(NetError::Remote { text, .. }) => println!("{task} failed: {text}"),
            Err(other) => return Err(other),
        }
    }
    Ok(())
}
