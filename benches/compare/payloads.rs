//! Made-up payment data: fixed field names, and values that differ from one document to the next.

use std::cell::RefCell;
use std::collections::HashMap;

use bytes::Bytes;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

const WORDS: &str = "invoice order refund deposit monthly annual licence freight parts service hosting cotton steel coffee \
    north south harbour market bridge garden station valley river mill trading logistics studio supply works retail \
    premium basic express standard return credit balance advance commission rental ticket booking repair design";

fn words(rng: &mut StdRng, count: usize) -> String {
    let all: Vec<_> = WORDS.split_whitespace().collect();
    (0..count).map(|_| all[rng.random_range(0..all.len())]).collect::<Vec<_>>().join(" ")
}

fn payment(rng: &mut StdRng) -> Value {
    let id = |rng: &mut StdRng, prefix: &str| {
        format!("{prefix}_{}", Alphanumeric.sample_string(rng, 24))
    };
    let uuid =
        |rng: &mut StdRng| uuid::Builder::from_random_bytes(rng.random()).into_uuid().to_string();
    let time = |rng: &mut StdRng| {
        onceward::rules::time::Time(rng.random_range(1_790_000_000_000..1_800_000_000_000))
            .to_string()
    };
    let pick =
        |rng: &mut StdRng, options: &[&'static str]| options[rng.random_range(0..options.len())];
    let money = |rng: &mut StdRng| json!({ "amount": rng.random_range(100..900_000), "currency": pick(rng, &["EUR", "USD", "GBP", "SGD"]) });
    let item = |rng: &mut StdRng| json!({ "sku": Alphanumeric.sample_string(rng, 8), "name": words(rng, 3), "quantity": rng.random_range(1..20), "unit_price": money(rng) });
    json!({
        "id": id(rng, "po"), "object": "payout", "status": pick(rng, &["pending", "paid", "in_transit"]), "total": money(rng), "fee": money(rng),
        "created_at": time(rng), "description": words(rng, 6), "reference": uuid(rng), "customer": id(rng, "cus"), "livemode": true,
        "destination": {
            "id": id(rng, "ba"), "type": "bank_account", "holder_name": words(rng, 2), "last4": rng.random_range(1000..9999).to_string(),
            "routing_number": rng.random_range(100_000_000..999_999_999).to_string(), "fingerprint": Alphanumeric.sample_string(rng, 16),
        },
        "address": { "line1": format!("{} {}", rng.random_range(1..400), words(rng, 2)), "line2": null, "city": words(rng, 1), "postal_code": rng.random_range(10_000..99_999).to_string(), "country": pick(rng, &["DE", "US", "GB", "SG"]) },
        "exchange_rate": f64::from(rng.random_range(500_000..1_900_000)) / 1e6, "arrival_date": time(rng), "failure_code": null, "failure_message": null,
        "balance_transaction": id(rng, "txn"), "statement_descriptor": words(rng, 2).to_uppercase(),
        "risk": { "score": rng.random_range(0..100), "level": pick(rng, &["normal", "elevated"]), "checks": { "sanctions": "pass", "velocity": pick(rng, &["pass", "review"]) } },
        "metadata": { "order_id": uuid(rng), "channel": pick(rng, &["api", "dashboard", "batch"]), "note": words(rng, 4) },
        "receipt_url": format!("https://pay.example.com/receipts/{}", Alphanumeric.sample_string(rng, 40)),
        "first_item": item(rng), "second_item": item(rng), "third_item": item(rng), "updated_at": time(rng),
    })
}

/// A JSON object of exactly `size` bytes: whole payments while they fit, then fields of one more.
pub fn json(size: usize, seed: u64) -> Bytes {
    let rng = &mut StdRng::seed_from_u64(seed);
    let (mut fields, mut room) = (Map::new(), size - r#"{"note":""}"#.len());
    while room > 4000 {
        let (name, value) = (format!("payment_{}", rng.random::<u32>()), payment(rng));
        room -= name.len() + value.to_string().len() + 4;
        fields.insert(name, value);
    }
    for (name, value) in payment(rng).as_object().unwrap() {
        if let Some(left) = room.checked_sub(name.len() + value.to_string().len() + 4) {
            room = left;
            fields.insert(name.clone(), value.clone());
        }
    }
    fields.insert("note".into(), words(rng, room)[..room].into());
    Value::Object(fields).to_string().into()
}

/// One of many results of this size. Each is stored by itself, so repeats save nothing.
pub fn result(size: usize) -> Bytes {
    thread_local!(static MADE: RefCell<HashMap<usize, Vec<Bytes>>> = RefCell::default());
    MADE.with_borrow_mut(|made| {
        let variants = made.entry(size).or_insert_with(|| {
            (0..(1_000_000 / size as u64).max(1)).map(|seed| json(size, seed)).collect()
        });
        variants[rand::random_range(0..variants.len())].clone()
    })
}

/// The same text under ROT13: as compressible, but with no name that the proxy's vocabulary has.
pub fn foreign(text: &[u8]) -> Bytes {
    text.iter()
        .map(|&byte| if byte.is_ascii_lowercase() { b'a' + (byte - b'a' + 13) % 26 } else { byte })
        .collect()
}

pub fn form(size: usize) -> Bytes {
    let (rng, mut text) = (&mut StdRng::seed_from_u64(1), String::new());
    while text.len() < size {
        text += &format!("items%5B{}%5D={}&", rng.random::<u32>(), words(rng, 2).replace(' ', "+"));
    }
    Bytes::from(text).slice(..size)
}

/// With the boundary `b0undary`.
pub fn multipart(size: usize) -> Bytes {
    let (start, end) = (
        b"--b0undary\r\ncontent-disposition: form-data; name=\"f\"\r\n\r\n",
        b"\r\n--b0undary--\r\n",
    );
    let file: Vec<u8> =
        StdRng::seed_from_u64(1).random_iter().take(size - start.len() - end.len()).collect();
    [&start[..], &file, end].concat().into()
}
