//! Which headers are a caller's credentials, and the digest that stands in for them.

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::digest::Fields;

const USUAL_ENDINGS: [&str; 5] =
    ["authorization", "api-key", "apikey", "auth-token", "access-token"];

/// A digest: the credentials themselves are never stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Credentials(pub [u8; 16]);

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum CredentialNames {
    /// The usual names, or else `cookie`.
    Usual,
    /// Lower-case names, each with at most one `*` for any text.
    Patterns(Vec<String>),
}

impl CredentialNames {
    /// Whether `name` can ever count as a credential.
    pub fn include(&self, name: &HeaderName) -> bool {
        self.matches(name) || (*self == CredentialNames::Usual && name == header::COOKIE)
    }

    fn matches(&self, name: &HeaderName) -> bool {
        let name = name.as_str();
        match self {
            CredentialNames::Usual => USUAL_ENDINGS.iter().any(|ending| name.ends_with(ending)),
            CredentialNames::Patterns(patterns) => {
                patterns.iter().any(|pattern| match pattern.split_once('*') {
                    Some((start, end)) => {
                        name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
                    }
                    None => name == pattern,
                })
            }
        }
    }

    /// The request's credentials, sorted by name so that header order does not count.
    pub fn find<'a>(&self, headers: &'a HeaderMap) -> Vec<(&'a HeaderName, &'a HeaderValue)> {
        let present = || headers.iter().filter(|(_, value)| !value.is_empty());
        let mut found: Vec<_> = present().filter(|(name, _)| self.matches(name)).collect();
        if found.is_empty() && *self == CredentialNames::Usual {
            found.extend(present().filter(|(name, _)| *name == header::COOKIE));
        }
        found.sort_by_key(|(name, _)| name.as_str());
        found
    }
}

impl Credentials {
    pub fn of(found: &[(&HeaderName, &HeaderValue)]) -> Credentials {
        let mut fields = Fields::default();
        for (name, value) in found {
            fields.add(name).add(value);
        }
        Credentials(fields.finish())
    }
}
