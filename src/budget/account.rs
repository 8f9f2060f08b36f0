//! Counting bytes against a limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// The sum of some [`Permit`]s, and the limit that their holders keep to. Clones share both.
#[derive(Clone, Debug)]
pub(crate) struct Account(Arc<Balance>);

#[derive(Debug)]
struct Balance {
    used: AtomicUsize,
    limit: usize,
    parent: Option<Account>,
}

/// Bytes that count in an [`Account`] until this is dropped.
#[derive(Debug)]
pub(crate) struct Permit {
    account: Account,
    bytes: usize,
}

impl Account {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Balance { used: 0.into(), limit, parent: None }))
    }

    pub fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    /// An account with a limit of its own, whose permits count in this one too.
    pub fn subaccount(&self, limit: usize) -> Self {
        Self(Arc::new(Balance { used: 0.into(), limit, parent: Some(self.clone()) }))
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn room(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    pub fn excess(&self) -> usize {
        self.used().saturating_sub(self.limit())
    }

    /// An empty account is never full, so that work goes on under any limit.
    pub fn is_full(&self) -> bool {
        self.used() >= self.limit().max(1)
    }

    pub fn is_half_full(&self) -> bool {
        self.used() > self.limit() / 2
    }

    /// Counts bytes that are held already, whatever the limit.
    pub fn take(&self, bytes: usize) -> Permit {
        let mut permit = Permit { account: self.clone(), bytes: 0 };
        permit.resize(bytes);
        permit
    }

    /// A permit within the limit. The only permit of an account may be of any size.
    pub fn try_take(&self, bytes: usize) -> Option<Permit> {
        let permit = self.take(bytes);
        (self.excess() == 0 || self.used() == bytes).then_some(permit)
    }

    fn with_ancestors(&self) -> impl Iterator<Item = &Balance> {
        std::iter::successors(Some(&*self.0), |balance| Some(&*balance.parent.as_ref()?.0))
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change != 0 {
            for balance in self.account.with_ancestors() {
                balance.used.fetch_add(change, Relaxed);
            }
        }
    }

    /// Grows only within the limit of its own account. Returns whether it is now of that size.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let before = self.bytes;
        self.resize(bytes);
        if bytes > before && self.account.excess() > 0 {
            self.resize(before);
        }
        self.bytes == bytes
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    /// The same bytes, which hold this permit until their last slice is dropped.
    pub fn attach_to(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Counted { bytes, _permit: self })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
    }
}

struct Counted {
    bytes: Bytes,
    _permit: Permit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
