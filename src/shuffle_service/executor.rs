//! An executor's files, reached so that nothing which a peer names or changes leads out of its directories.
//!
//! Each step from a root is opened relative to the last and follows no link, so a check cannot go stale.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, fstat, openat, unlinkat};
use rustix::io::Errno;

use crate::block::spark_placement;
use crate::wire::service::Registration;

const MOST_DIRS: usize = 256;
const LONGEST_ID: usize = 1024;
const LONGEST_PATH: usize = 4096;

/// A directory of the operator's, as it was given and as it resolves.
pub(super) struct Root {
    pub given: PathBuf,
    pub real: PathBuf,
}

pub(super) struct Executor {
    pub registration: Registration,
    /// Tells it from an earlier registration under the same ids.
    pub serial: u64,
    /// Each as the real path of its root, and the steps from there.
    dirs: Vec<(PathBuf, PathBuf)>,
}

/// Keeps each directory open from its first use on.
pub(super) struct Files<'a> {
    pub executor: &'a Executor,
    open: Vec<Option<(OwnedFd, u32)>>,
}

impl Executor {
    pub fn new(registration: Registration, roots: &[Root], serial: u64) -> Result<Self, String> {
        let Registration { app, executor, dirs, sub_dirs } = &registration;
        if !(1..=MOST_DIRS).contains(&dirs.len()) || *sub_dirs < 1 {
            return Err(format!(
                "an executor needs 1 to {MOST_DIRS} local directories, and at least one subdirectory"
            ));
        } else if app.len().max(executor.len()) > LONGEST_ID
            || dirs.iter().any(|dir| dir.len() > LONGEST_PATH)
        {
            return Err(format!("an id may have {LONGEST_ID} bytes, and a path {LONGEST_PATH}"));
        }
        let locate = |dir: &String| {
            let under = |root: &Root| {
                [&root.real, &root.given].into_iter().find_map(|path| {
                    Some((root.real.clone(), Path::new(dir).strip_prefix(path).ok()?))
                })
            };
            let found =
                roots.iter().filter_map(under).min_by_key(|(_, steps)| steps.as_os_str().len());
            let (root, steps) = found.ok_or_else(|| {
                format!("the directory {dir:?} is under no --local-dir of the shuffle service")
            })?;
            let is_plain = steps.components().all(|step| matches!(step, Component::Normal(_)));
            if is_plain
                && steps
                    .file_name()
                    .is_some_and(|name| name.as_encoded_bytes().starts_with(b"blockmgr-"))
            {
                Ok((root, steps.components().collect()))
            } else {
                Err(format!("the directory {dir:?} must end in blockmgr-* and have no `..`"))
            }
        };
        Ok(Self { dirs: dirs.iter().map(locate).collect::<Result<_, _>>()?, registration, serial })
    }

    /// Its directories, each spelt one way.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.dirs.iter().map(|(root, steps)| root.join(steps))
    }

    pub fn files(&self) -> Files<'_> {
        Files { executor: self, open: self.dirs.iter().map(|_| None).collect() }
    }

    pub fn open_dir(&self, number: usize) -> io::Result<OwnedFd> {
        let (root, steps) = &self.dirs[number];
        let root = openat(CWD, root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        steps.iter().try_fold(root, step_into)
    }

    pub fn is_gone(&self) -> bool {
        (0..self.dirs.len()).all(|number| {
            self.open_dir(number).is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
        })
    }

    pub fn path_of(&self, name: &str) -> String {
        let (dir, sub_dir) = self.place_of(name);
        format!("{}/{sub_dir}/{name}", self.registration.dirs[dir].trim_end_matches('/'))
    }

    fn place_of(&self, name: &str) -> (usize, String) {
        let (dir, sub_dir) =
            spark_placement(name, self.dirs.len(), self.registration.sub_dirs as usize);
        (dir, format!("{sub_dir:02x}"))
    }
}

impl Files<'_> {
    /// A file of another owner may be a hard link to one that the executor's user could not read.
    pub fn open(&mut self, name: &str) -> io::Result<(File, std::fs::Metadata)> {
        let (directory, owner) = self.directory_of(name)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(openat(directory, name, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.uid() != owner {
            return Err(io::Error::other("it is no regular file of the directory's owner"));
        }
        Ok((file, metadata))
    }

    pub fn remove(&mut self, name: &str) -> io::Result<()> {
        Ok(unlinkat(self.directory_of(name)?.0, name, AtFlags::empty())?)
    }

    fn directory_of(&mut self, name: &str) -> io::Result<(OwnedFd, u32)> {
        let (number, sub_dir) = self.executor.place_of(name);
        let (directory, owner) = match &mut self.open[number] {
            Some(open) => open,
            closed => {
                let directory = self.executor.open_dir(number)?;
                let owner = fstat(&directory)?.st_uid;
                closed.insert((directory, owner))
            }
        };
        Ok((step_into(directory, sub_dir)?, *owner))
    }
}

fn step_into(directory: impl AsFd, name: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(openat(
        directory,
        name.as_ref(),
        OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Why a request was not served. A client retries if the connection closes, and reruns a stage if it is told of a failure.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    Lasting(String),
    Passing(String),
}

impl Fault {
    pub fn of(cause: &io::Error, what: impl std::fmt::Display) -> Self {
        let passes = matches!(
            Errno::from_io_error(cause),
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN)
        );
        (if passes { Self::Passing } else { Self::Lasting })(format!("{what}: {cause}"))
    }
}
