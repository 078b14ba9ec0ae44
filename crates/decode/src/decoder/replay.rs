//! Decodes single records outside their original input, such as the payloads of DLQ records.

use super::decoded_batch::DecodeErrorKind;
use super::frame::Frame;
use super::record_decoder::Decoder;

impl Decoder {
    /// Decodes `payload` as the next row: as CSV if it has a `header`, and otherwise as JSON.
    pub fn push_payload(&mut self, payload: &[u8], header: Option<&str>) {
        let transcoded = self
            .encoding
            .filter(|_| simdutf8::basic::from_utf8(payload).is_err())
            .and_then(|encoding| encoding.decode_without_bom_handling_and_without_replacement(payload));
        let payload = transcoded.as_deref().map_or(payload, str::as_bytes);
        match header {
            Some(header) => self.push_csv_payload(payload, header),
            None => {
                self.replay_dialect = None;
                self.push_json(payload);
            }
        }
    }

    fn push_csv_payload(&mut self, payload: &[u8], header: &str) {
        let mut dialect = match self.replay_dialect.take() {
            Some(dialect) if dialect.header == header => dialect,
            _ => match self.find_header(header.as_bytes(), b'\n', true) {
                Ok((dialect, _)) => dialect,
                Err(error) => return self.push_unreadable(DecodeErrorKind::MalformedCsv, error.message),
            },
        };
        match dialect.splitter.frame_row(payload, true) {
            Frame::Record { next, .. } if next == payload.len() => self.push_csv(payload, &dialect),
            _ => self.push_unreadable(DecodeErrorKind::MalformedCsv, "the payload is not one CSV row".to_owned()),
        }
        self.replay_dialect = Some(dialect);
    }
}
