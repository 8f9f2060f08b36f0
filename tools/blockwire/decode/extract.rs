//! Writing a capture's blocks to files.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blockwire::BlockId;
use foldhash::{HashMap, HashSet};

use crate::capture::{Entry, Kept};
use crate::options::WrongCall;

/// File systems allow 255 bytes, and a number may follow.
const MAX_NAME: usize = 200;

pub struct Extractor {
    folder: PathBuf,
    /// Each block's name, length and checksum.
    saved: HashSet<(BlockId, usize, u32)>,
    /// How many files have taken each name that was wanted more than once.
    takers: HashMap<String, u64>,
}

impl Extractor {
    pub fn create(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        fs::create_dir_all(folder).with_context(|| format!("cannot create {shown}"))?;
        if fs::read_dir(folder)?.next().is_some() {
            return Err(WrongCall(format!("--extract: {shown} is not empty")).into());
        }
        Ok(Self { folder: folder.into(), saved: HashSet::default(), takers: HashMap::default() })
    }

    /// Saves the block in `entry`, if it has one and the same was not saved before.
    pub fn save(&mut self, entry: &Entry, body: &mut Kept) -> Result<()> {
        let id = &entry.head.id;
        if !entry.carries_block()
            || !self.saved.insert((id.clone(), entry.head.data_len, entry.crc32))
        {
            return Ok(());
        }
        let name = file_name(id.name());
        let mut path = self.folder.join(&name);
        let file = loop {
            match File::options().write(true).create_new(true).mode(0o600).open(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    let takers = self.takers.entry(name.clone()).or_insert(1);
                    *takers += 1;
                    path.set_file_name(format!("{name}~{takers}"));
                }
                other => break other,
            }
        };
        file.and_then(|mut file| body.copy_to(entry.data(), &mut file))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn tell(&self) {
        eprintln!("Blocks written to {}: {}", self.folder.display(), self.saved.len());
    }
}

/// One plain path component: all but letters, digits, `_` and an inner `-` or `.` becomes `%XX`.
fn file_name(block: &str) -> String {
    let mut name = String::new();
    for c in block.chars() {
        if c.is_alphanumeric() || c == '_' || matches!(c, '-' | '.') && !name.is_empty() {
            name.push(c);
        } else {
            name.extend(c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("%{byte:02X}")));
        }
        if name.len() >= MAX_NAME {
            break;
        }
    }
    name
}
