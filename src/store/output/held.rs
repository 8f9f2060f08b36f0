//! A map output that the stores hold.

use std::ops::Range;
use std::sync::Arc;

use crate::block::{BlockId, Outline, Verdict};
use crate::store::catalog::Catalog;
use crate::store::disk::{Extent, MapOutput, StoredFile};
use crate::store::reader::BlockReader;

pub(crate) struct HeldOutput {
    catalog: Arc<Catalog>,
    id: BlockId,
    file: Arc<StoredFile>,
}

impl HeldOutput {
    pub(in crate::store) fn find(catalog: &Arc<Catalog>, id: &BlockId) -> Option<Self> {
        let file = Arc::clone(catalog.lock().output(id)?);
        Some(Self::new(catalog, id, file))
    }

    /// `file` must have an index.
    pub(super) fn new(catalog: &Arc<Catalog>, id: &BlockId, file: Arc<StoredFile>) -> Self {
        Self { catalog: Arc::clone(catalog), id: id.clone(), file }
    }

    pub fn outline(&self) -> Outline {
        self.index().state().outline.clone()
    }

    /// One that is gone with no verdict has been removed.
    pub fn verdict(&self) -> Verdict {
        let is_here =
            self.catalog.lock().output(&self.id).is_some_and(|file| Arc::ptr_eq(file, &self.file));
        match self.index().state().verdict {
            Verdict::Open if !is_here => Verdict::Removed,
            verdict => verdict,
        }
    }

    /// Where these blocks lie, if it has this digest and all of them.
    pub fn blocks(&self, digest: u64, reducers: Range<u32>) -> Option<Vec<Range<u64>>> {
        let outline = &self.index().state().outline;
        (outline.digest == digest)
            .then(|| reducers.map(|reducer| outline.block(reducer)).collect())?
    }

    pub fn reader(&self, reducer: u32, range: Range<u64>) -> BlockReader {
        BlockReader::of_part(
            &self.catalog,
            self.id.clone(),
            None,
            Arc::clone(&self.file),
            Extent { reducer: Some(reducer), range },
        )
    }

    fn index(&self) -> &MapOutput {
        self.file.output().expect("it was found by its index")
    }
}
