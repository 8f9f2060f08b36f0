//! The executors that have registered. They do so only once, so each is on disk before it is answered.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use log::{info, warn};
use parking_lot::Mutex;

use super::ServiceError;
use super::executor::{Executor, Fault, Root};
use super::records::Records;
use crate::wire::service::Registration;

/// About 25,000 executors with one directory each.
const MOST_BYTES: usize = 16 << 20;

pub(super) struct Registry {
    roots: Vec<Root>,
    /// New ones go into the first. It is held while a file and its entry change.
    records: Mutex<Vec<Records>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    executors: HashMap<(String, String), Arc<Executor>>,
    /// The application of each directory, and how many of its executors have that.
    claims: HashMap<PathBuf, (String, usize)>,
    bytes: usize,
    serial: u64,
}

impl Registry {
    pub fn open(local_dirs: &[PathBuf]) -> Result<Self, ServiceError> {
        let (mut roots, mut records, mut state) = (Vec::new(), Vec::new(), State::default());
        let mut saved = Vec::new();
        for path in local_dirs {
            let unusable = |cause| ServiceError::Directory { path: path.clone(), cause };
            let real = std::fs::create_dir_all(path)
                .and_then(|()| path.canonicalize())
                .map_err(unusable)?;
            // An earlier service may have had its directories in another order.
            if roots.iter().all(|root: &Root| root.real != real)
                && (records.is_empty() || Records::exist_in(&real))
            {
                let found = Records::open(&real).map_err(unusable)?;
                saved.extend(found.load().map_err(unusable)?);
                records.push(found);
            }
            roots.push(Root { given: std::path::absolute(path).map_err(unusable)?, real });
        }
        for registration in saved {
            match state.admit(registration, &roots) {
                Ok(executor) => state.insert(executor),
                Err(cause) => warn!("passing over a registration: {cause}"),
            }
        }
        let registry = Self { roots, records: Mutex::new(records), state: Mutex::new(state) };
        registry.forget_those_gone();
        Ok(registry)
    }

    pub fn len(&self) -> usize {
        self.state.lock().executors.len()
    }

    pub fn get(&self, app: &str, executor: &str) -> Result<Arc<Executor>, Fault> {
        let found = self.state.lock().executors.get(&(app.into(), executor.into())).cloned();
        found.ok_or_else(|| {
            Fault::Lasting(format!("Executor is not registered (appId={app}, execId={executor})"))
        })
    }

    pub fn register(&self, registration: Registration) -> Result<(), Fault> {
        let records = self.records.lock();
        let executor =
            self.state.lock().admit(registration, &self.roots).map_err(Fault::Lasting)?;
        for (number, dir) in executor.registration.dirs.iter().enumerate() {
            executor.open_dir(number).map_err(|cause| {
                Fault::of(&cause, format_args!("cannot open {dir:?} without following a link"))
            })?;
        }
        records[0]
            .save(&executor.registration)
            .map_err(|cause| Fault::of(&cause, "cannot save the registration"))?;
        records[1..].iter().for_each(|older| older.delete(&executor.registration));
        info!(
            "executor {:?} of {:?} has registered",
            executor.registration.executor, executor.registration.app
        );
        self.state.lock().insert(executor);
        Ok(())
    }

    /// No message says that an executor has ended, but whoever ran it deletes its directories.
    pub fn forget_those_gone(&self) {
        let executors = Vec::from_iter(self.state.lock().executors.values().cloned());
        for executor in executors.into_iter().filter(|executor| executor.is_gone()) {
            let (records, registration) = (self.records.lock(), &executor.registration);
            if self
                .get(&registration.app, &registration.executor)
                .is_ok_and(|now| now.serial == executor.serial)
            {
                self.state.lock().remove(registration);
                records.iter().for_each(|records| records.delete(registration));
            }
        }
    }
}

impl State {
    fn admit(&mut self, registration: Registration, roots: &[Root]) -> Result<Executor, String> {
        self.serial += 1;
        let executor = Executor::new(registration, roots, self.serial)?;
        let is_taken = |path: &PathBuf| {
            self.claims.get(path).is_some_and(|(app, _)| *app != executor.registration.app)
        };
        if let Some(path) = executor.paths().find(is_taken) {
            return Err(format!("another application has registered {path:?}"));
        } else if self.bytes + weight(&executor.registration) > MOST_BYTES {
            return Err(format!(
                "registrations may take {} MiB: delete the directories of applications that have ended",
                MOST_BYTES >> 20
            ));
        }
        Ok(executor)
    }

    fn insert(&mut self, executor: Executor) {
        let registration @ Registration { app, .. } = &executor.registration;
        self.remove(registration);
        self.bytes += weight(registration);
        for path in executor.paths() {
            self.claims.entry(path).or_insert_with(|| (app.clone(), 0)).1 += 1;
        }
        self.executors.insert((app.clone(), registration.executor.clone()), Arc::new(executor));
    }

    fn remove(&mut self, Registration { app, executor, .. }: &Registration) {
        let Some(executor) = self.executors.remove(&(app.clone(), executor.clone())) else {
            return;
        };
        self.bytes -= weight(&executor.registration);
        for path in executor.paths() {
            if let Some((app, count @ 2..)) = self.claims.remove(&path) {
                self.claims.insert(path, (app, count - 1));
            }
        }
    }
}

fn weight(Registration { app, executor, dirs, .. }: &Registration) -> usize {
    200 + 2 * (app.len() + executor.len())
        + dirs.iter().map(|dir| 150 + app.len() + 3 * dir.len()).sum::<usize>()
}
