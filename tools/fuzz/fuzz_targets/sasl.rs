//! No token panics either role, and none logs in without the secret.

#![no_main]

use blockwire::wire::sasl::{self, Secret, SecurityMessage};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|token: &[u8]| {
    if let Ok(message) = SecurityMessage::decode(token) {
        assert!(token.starts_with(&message.encode()));
        let _ = message.step();
    }
    // The fuzzer learns values from comparisons, so the secret differs from run to run.
    let secret = Secret::new(sasl::fresh_nonce()).unwrap();
    assert!(sasl::verify(&secret, "nonce", token).is_err());
    let (_, expected) = sasl::respond(&secret, &sasl::challenge("nonce"), "cnonce").unwrap();
    assert!(expected.check(token).is_err());

    if let Ok((response, expected)) = sasl::respond(&secret, token, "cnonce") {
        let proof =
            sasl::verify(&secret, &sasl::challenge_nonce(token).unwrap(), &response).unwrap();
        assert_eq!(expected.check(&proof), Ok(()));
    }
});
