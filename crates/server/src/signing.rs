//! Credentials that carry their own claim, so that nothing need be stored to check one.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

pub fn is_same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

pub fn signed(key: &str, claim: &str) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("it takes a key of any length");
    format!("{claim}.{}", hex::encode(mac.chain_update(claim).finalize().into_bytes()))
}

/// The claim, if it was signed with this key.
pub fn verified<'a>(key: &str, credential: &'a str) -> Option<&'a str> {
    credential.rsplit_once('.').map(|(claim, _)| claim).filter(|claim| is_same(&signed(key, claim), credential))
}
