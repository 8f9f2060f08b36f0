//! How a peer is told what to run.

use super::block;

/// A tuning value that the environment may override.
pub fn knob<T: std::str::FromStr>(name: &str, default: T) -> T {
    match std::env::var(name) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("bad {name}={text}")),
        Err(_) => default,
    }
}

/// `server|client OP SIZE DEPTH SECONDS`
#[derive(Clone)]
pub struct Args {
    pub server: bool,
    pub op: String,
    pub size: usize,
    pub depth: usize,
    pub seconds: f64,
    pub blocks: usize,
}

impl Args {
    pub fn parse() -> Args {
        let words: Vec<String> = std::env::args().collect();
        assert!(words.len() == 6, "usage: server|client OP SIZE DEPTH SECONDS");
        let size: usize = words[3].parse().unwrap();
        Args {
            server: words[1] == "server",
            op: words[2].clone(),
            size,
            depth: words[4].parse().unwrap(),
            seconds: words[5].parse().unwrap(),
            blocks: ((256 << 20) / size).clamp(1, 4096),
        }
    }

    pub fn working_set(&self) -> Vec<Vec<u8>> {
        (0..self.blocks).map(|id| block(id, self.size)).collect()
    }
}

pub fn port() -> u16 {
    std::env::var("PORT").expect("PORT").parse().unwrap()
}
