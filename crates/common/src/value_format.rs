//! A column's `format`.

use chrono::format::{Item, StrftimeItems};

use crate::error::Result;
use crate::schema::Type;

fn contains_temporal_type(ty: &Type) -> bool {
    ty.is_temporal() || ty.children().iter().any(|child| contains_temporal_type(&child.ty))
}

#[derive(Clone, Debug, Default)]
pub enum ValueFormat {
    #[default]
    Standard,
    /// A count of time units since 1970. With `Epoch(exponent)`, a unit is 10^`exponent` microseconds.
    Epoch(i32),
    Strftime(Vec<Item<'static>>),
    Base64,
}

impl ValueFormat {
    pub fn parse(format: &str, ty: &Type) -> Result<Self, String> {
        match format {
            "base64" if *ty == Type::Binary => Ok(Self::Base64),
            _ if !contains_temporal_type(ty) => {
                Err(format!("`format` is for dates and timestamps, or is `base64` for binary, but the type is {ty}"))
            }
            // The parser ignores a time zone name, which would silently shift the timestamp.
            _ if format.contains("%Z") && !format.contains('z') => {
                Err("a time zone name (%Z) is ambiguous; write it literally in the pattern, and set source.timezone"
                    .into())
            }
            "epoch_s" => Ok(Self::Epoch(6)),
            "epoch_ms" => Ok(Self::Epoch(3)),
            "epoch_us" => Ok(Self::Epoch(0)),
            "epoch_ns" => Ok(Self::Epoch(-3)),
            _ => match StrftimeItems::new(format).parse_to_owned() {
                Ok(items) if format.contains('%') => Ok(Self::Strftime(items)),
                _ => Err(format!(
                    "`{format}` is not epoch_s, epoch_ms, epoch_us, epoch_ns or a strftime pattern such as \"%d/%m/%Y\""
                )),
            },
        }
    }
}
