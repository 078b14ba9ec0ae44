//! Casts to `boolean`.

use super::error::CastError;

const TRUE_LITERALS: [&str; 5] = ["true", "t", "yes", "y", "1"];
const FALSE_LITERALS: [&str; 5] = ["false", "f", "no", "n", "0"];

pub fn to_boolean(text: &str) -> Result<bool, CastError> {
    let matches_any = |literals: [&str; 5]| literals.iter().any(|literal| literal.eq_ignore_ascii_case(text));
    if matches_any(TRUE_LITERALS) {
        Ok(true)
    } else if matches_any(FALSE_LITERALS) {
        Ok(false)
    } else {
        Err("which is true or false")
    }
}
