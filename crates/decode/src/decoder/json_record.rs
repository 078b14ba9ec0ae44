//! Decodes one JSON record.

use jiter::Jiter;

use super::decoded_batch::DecodeErrorKind;
use super::json_nesting::exceeds_max_depth;
use super::limits::MAX_DEPTH;
use super::record_decoder::Decoder;

impl Decoder {
    /// Pushes a row and returns `true` if `record` is a valid JSON object. Otherwise it pushes nothing.
    #[inline]
    pub(super) fn try_push_json(&mut self, record: &[u8]) -> bool {
        let Ok(text) = simdutf8::basic::from_utf8(record) else { return false };
        self.context.structural_index.attach(record);
        let is_valid = self.resolver.resolve_object(text, &mut self.context.structural_index)
            && !(self.resolver.has_nested_value && exceeds_max_depth(record));
        if is_valid {
            self.push_resolved_row(text, |_| false);
        }
        self.context.structural_index.detach();
        is_valid
    }

    #[inline]
    pub(super) fn push_json(&mut self, record: &[u8]) {
        if !self.try_push_json(record) {
            self.push_invalid_json(record);
        }
    }

    #[cold]
    fn push_invalid_json(&mut self, record: &[u8]) {
        let Some(text) = self.validate_utf8(record) else { return };
        if exceeds_max_depth(record) {
            let detail = format!("the record is nested more than {MAX_DEPTH} levels deep");
            self.push_unreadable(DecodeErrorKind::TooLarge, detail);
        } else {
            self.push_unreadable(DecodeErrorKind::MalformedJson, describe_syntax_error(text));
        }
    }
}

fn describe_syntax_error(record: &str) -> String {
    let mut parser = Jiter::new(record.as_bytes()).with_allow_inf_nan();
    let mut detail = match parser.next_skip().and_then(|()| parser.finish()) {
        Err(error) => format!("{} at byte {}", error.error_type, error.index),
        Ok(()) => "expected a JSON object".to_owned(),
    };
    if record.trim() == "{" || record.starts_with('[') {
        detail += "; for an array or pretty-printed JSON, set source.format to json";
    }
    detail
}
