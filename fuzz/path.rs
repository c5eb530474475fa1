//! A folded path has nothing left in it that a framework could read another way.

#![no_main]

use onceward::rules::path::{fold, fold_host, is_ambiguous};

libfuzzer_sys::fuzz_target!(|path: &str| {
    let folded = fold(path);
    assert!(folded.starts_with('/') && !folded.contains([';', '\\']));
    assert!(
        folded == "/" || folded[1..].split('/').all(|segment| !matches!(segment, "" | "." | ".."))
    );
    // Escapes are decoded once only, so a path that still has some folds further.
    assert!(folded.contains('%') || fold(&folded) == folded);
    assert!(folded.contains('%') || !is_ambiguous(&folded));
    assert_eq!(is_ambiguous(path), is_ambiguous(&path.to_ascii_uppercase()));
    assert_eq!(fold_host(path), fold_host(&path.to_ascii_uppercase()));
});
