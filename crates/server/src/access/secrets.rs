//! Making, comparing and signing secrets.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

pub fn new_secret() -> io::Result<String> {
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(io::Error::other)?;
    Ok(hex::encode(random))
}

pub fn hash(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// Compares two secrets in constant time.
pub fn is_same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

/// Returns a claim with its signature, so that nothing need be stored to check it.
pub fn signed(key: &str, claim: &str) -> String {
    format!("{claim}.{}", hex::encode(hmac(key.as_bytes(), claim)))
}

pub fn hmac(key: &[u8], message: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("it takes a key of any length");
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

/// Returns the credential's claim if it was signed with this key.
pub fn verified<'a>(key: &str, credential: &'a str) -> Option<&'a str> {
    credential.rsplit_once('.').map(|(claim, _)| claim).filter(|claim| is_same(&signed(key, claim), credential))
}
