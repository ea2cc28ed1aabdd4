//! The server: one engine task that owns the scheduler, and the HTTP API in front of it.
//!
//! Each of these layers imports only those that come after it, and a test holds them to that:
//!
//! 1. `runtime` starts a server: its listeners, its election, and its executor, which no other layer names.
//! 2. `compat` translates other products' APIs.
//! 3. `http` has the routes of our own API.
//! 4. `services` has the features that work beside the engine, or through it.
//! 5. `engine` owns the state, and is the only one to change it.
//! 6. `access` knows users and credentials, and decides who may do what.

mod access;
mod compat;
mod engine;
mod http;
mod runtime;
mod services;

pub use self::runtime::{Fingerprint, Home, Installation, Offers, Options, serve, set_up_tls};
