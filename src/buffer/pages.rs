//! Advice to the kernel about pages.

/// Hands back the pages under `bytes`, whose contents become zero in part.
///
/// The allocator would keep them resident, once for each thread that has held such buffers. With
/// this, the peak under blocks of mixed sizes follows the budget instead of being five times it.
pub(crate) fn release(bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    linux::advise(bytes.as_mut_ptr_range(), rustix::mm::Advice::LinuxDontNeed);
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}

/// Asks for huge pages under the unused capacity of `bytes`. Faulting small ones in takes longer
/// than receiving the bytes that fill them.
pub(crate) fn prefer_huge(bytes: &mut Vec<u8>) {
    #[cfg(target_os = "linux")]
    {
        let spare = bytes.spare_capacity_mut().as_mut_ptr_range();
        linux::advise(spare.start.cast()..spare.end.cast(), rustix::mm::Advice::LinuxHugepage);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "madvise has no safe form")]
mod linux {
    use std::ops::Range;

    use rustix::mm::{Advice, madvise};

    /// `range` must come from an exclusive borrow. Failure only costs speed or memory.
    pub(super) fn advise(range: Range<*mut u8>, advice: Advice) {
        let page = rustix::param::page_size();
        let start = range.start.addr().next_multiple_of(page);
        let end = range.end.addr() / page * page;
        if start < end {
            // SAFETY: only whole pages inside the exclusively borrowed range are named, so nothing
            // else is affected. They stay mapped, and at most turn to zeros, which are valid bytes.
            let _ = unsafe { madvise(range.start.with_addr(start).cast(), end - start, advice) };
        }
    }
}
