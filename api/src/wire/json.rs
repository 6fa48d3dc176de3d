//! Bodies in JSON: ids as numbers or decimal strings, rows as nested lists.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{MAX_BODY_BYTES, Matrix, Message};
use crate::{Code, Context, Result, ensure};

pub fn decode(body: &[u8]) -> Result<Message<'static>> {
    decode_object(body)
}

/// Reads any JSON body of the API.
pub fn decode_object<T: de::DeserializeOwned>(body: &[u8]) -> Result<T> {
    // RFC 8259 lets a reader pass over a byte order mark, which Windows tools write.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // Serde would take a list for a struct's fields in order.
    ensure!(
        body.trim_ascii_start().starts_with(b"{"),
        InvalidRequest,
        "the body must be a JSON object in UTF-8"
    );
    serde_json::from_slice(body).or_code(Code::InvalidRequest, "invalid JSON body")
}

/// The reply to a lookup.
pub fn encode_values(values: &[f32], dimension: usize) -> Result<Vec<u8>> {
    let mut body = br#"{"values":["#.to_vec();
    for (index, row) in values.chunks_exact(dimension).enumerate() {
        if index > 0 {
            body.push(b',');
        }
        serde_json::to_writer(&mut body, row).or_code(Code::Internal, "writing JSON")?;
        ensure!(
            body.len() + 2 <= MAX_BODY_BYTES,
            TooLarge,
            "the reply would be over 256 MiB; ask for fewer rows"
        );
    }
    body.extend_from_slice(b"]}");
    Ok(body)
}

pub(super) fn ids<'de, 'a, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Cow<'a, [i64]>>, D::Error> {
    Ok(Some(Vec::<Id>::deserialize(deserializer)?.into_iter().map(|id| id.0).collect()))
}

struct Id(i64);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct IdVisitor;
        impl Visitor<'_> for IdVisitor {
            type Value = Id;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an int64 id, as an integer or a decimal string")
            }

            fn visit_i64<E: de::Error>(self, id: i64) -> Result<Id, E> {
                Ok(Id(id))
            }

            fn visit_u64<E: de::Error>(self, id: u64) -> Result<Id, E> {
                id.try_into().map(Id).map_err(|_| E::invalid_value(de::Unexpected::Unsigned(id), &self))
            }

            fn visit_str<E: de::Error>(self, id: &str) -> Result<Id, E> {
                id.parse().map(Id).map_err(|_| E::invalid_value(de::Unexpected::Str(id), &self))
            }
        }
        deserializer.deserialize_any(IdVisitor)
    }
}

/// Reads nested lists straight into one flat buffer.
impl<'de> Deserialize<'de> for Matrix<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Rows)
    }
}

struct Rows;

impl<'de> Visitor<'de> for Rows {
    type Value = Matrix<'static>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut numbers, mut rows, mut first_width) = (Vec::new(), 0, None);
        while let Some(width) = list.next_element_seed(Row(&mut numbers))? {
            let first = *first_width.get_or_insert(width);
            if width != first {
                return Err(de::Error::custom(format!(
                    "row {rows} has {width} numbers, but row 0 has {first}"
                )));
            }
            rows += 1;
        }
        Ok(Matrix { numbers: numbers.into(), rows })
    }
}

/// Appends one row, and gives its width.
struct Row<'a>(&'a mut Vec<f32>);

impl<'de> DeserializeSeed<'de> for Row<'_> {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<usize, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Row<'_> {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a row, as a list of numbers")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<usize, A::Error> {
        let start = self.0.len();
        while let Some(number) = list.next_element()? {
            self.0.push(number);
        }
        Ok(self.0.len() - start)
    }
}
