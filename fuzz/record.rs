//! Any bytes either fail to decode, or give a record that survives being stored again.

#![no_main]

use bytes::Bytes;
use onceward::store::format::{decode, encode};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(record) = decode(&Bytes::copy_from_slice(data)) {
        assert_eq!(decode(&encode(&record, Vec::new()).into()), Ok(record));
    }
});
