//! A journal entry is a [`Header`], then the request in safetensors as the HTTP API takes it, then
//! zeros up to a multiple of the header's size. Requests are logged, not rows: a pooled update is
//! many times smaller than the rows that it changes.

use bytemuck::{Pod, Zeroable};
use embank_api::request::WriteKind;
use embank_api::wire::tensors::Encoded;

use super::RetryKey;
pub use crate::checksum::fingerprint;
use crate::maths::{Settings, Step};

pub const HEADER_BYTES: u64 = size_of::<Header>() as u64;
const KINDS: [WriteKind; 4] = [WriteKind::Put, WriteKind::Update, WriteKind::Delete, WriteKind::Import];

/// Little-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// CRC-32C of the rest of the header.
    checksum: u32,
    kind: u16,
    has_retry_key: u16,
    /// Where in its file the entry starts, so that a stray copy isn't taken for one.
    offset: u64,
    /// How much of the file was durable when the entry was written.
    pub synced: u64,
    pub body_bytes: u64,
    pub fingerprint: u64,
    retry_key: RetryKey,
    /// The hyperparameters in force, since the spec may change before a replay.
    pub settings: Settings,
    /// Unless zero, the fingerprint of the request, of which the body is only the admitted part.
    pub narrowed_from: u64,
    padding: [u8; 24],
}

impl Header {
    pub fn new(kind: WriteKind, body: &Encoded, retry_key: Option<RetryKey>, step: Step) -> Self {
        let kind = KINDS.iter().take_while(|&&other| other != kind).count() as u16;
        Self {
            kind,
            has_retry_key: retry_key.is_some().into(),
            body_bytes: body.pieces().map(|piece| piece.len() as u64).sum(),
            fingerprint: fingerprint(body.pieces()),
            retry_key: retry_key.unwrap_or_default(),
            settings: step.settings,
            ..Self::zeroed()
        }
    }

    pub fn placed(self, offset: u64, synced: u64) -> Self {
        let placed = Self { offset, synced, ..self };
        Self { checksum: placed.expected_checksum(), ..placed }
    }

    pub fn is_valid_at(&self, offset: u64) -> bool {
        self.offset == offset
            && self.checksum == self.expected_checksum()
            && (self.kind as usize) < KINDS.len()
    }

    fn expected_checksum(&self) -> u32 {
        crc_fast::crc32_iscsi(&bytemuck::bytes_of(self)[size_of::<u32>()..])
    }

    pub fn kind(&self) -> WriteKind {
        KINDS[self.kind as usize]
    }

    pub fn retry_key(&self) -> Option<RetryKey> {
        (self.has_retry_key != 0).then_some(self.retry_key)
    }

    /// What a retry of the request is compared with.
    pub fn request_fingerprint(&self) -> u64 {
        if self.narrowed_from == 0 { self.fingerprint } else { self.narrowed_from }
    }

    pub fn entry_bytes(&self) -> u64 {
        HEADER_BYTES + self.body_bytes.next_multiple_of(HEADER_BYTES)
    }
}
