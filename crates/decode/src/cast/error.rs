/// The reason that a cast failed. It is worded to follow text such as `amount is "x": expected bigint, `.
pub type CastError = &'static str;
