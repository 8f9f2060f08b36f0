//! The blocks that peers move.

pub fn name(id: usize) -> String {
    format!("block_{id:04}")
}

/// Pseudo-random bytes with the id in the first and last eight.
pub fn block(id: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    let mut state = id as u64 + 1;
    for word in bytes.chunks_exact_mut(8) {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        word.copy_from_slice(&state.to_le_bytes());
    }
    bytes[..8].copy_from_slice(&(id as u64).to_le_bytes());
    bytes[size - 8..].copy_from_slice(&(id as u64).to_le_bytes());
    bytes
}

/// The caller's whole use of a received block: length and both stamps.
pub fn check(bytes: &[u8], id: usize, size: usize) {
    let stamp = (id as u64).to_le_bytes();
    assert!(
        bytes.len() == size && bytes[..8] == stamp && bytes[size - 8..] == stamp,
        "wrong block {id}"
    );
}
