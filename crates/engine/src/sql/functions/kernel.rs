//! Defines a scalar function from a kernel over arrays.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::CastOptions;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::util::display::FormatOptions;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// With these options, a value that can't be cast is an error and not null.
pub const STRICT: CastOptions = CastOptions { safe: false, format_options: FormatOptions::new() };

type ReturnTypeRule = fn(&[DataType]) -> DataType;
/// Takes the arguments and the return type.
type Kernel = fn(&[ArrayRef], &DataType) -> Result<ArrayRef>;

/// A scalar function that is defined by a kernel over arrays.
#[derive(Debug)]
pub struct KernelFunction {
    name: &'static str,
    signature: Signature,
    get_return_type: ReturnTypeRule,
    kernel: Kernel,
    is_null_preserving: bool,
}

impl KernelFunction {
    /// Takes `argument_count` arguments of any type, or at least one if that is `None`.
    pub fn create(
        name: &'static str,
        argument_count: Option<usize>,
        get_return_type: ReturnTypeRule,
        kernel: Kernel,
    ) -> Arc<ScalarUDF> {
        let signature = create_signature(argument_count);
        Arc::new(Self { name, signature, get_return_type, kernel, is_null_preserving: false }.into())
    }

    /// Like [`Self::create`], for a `kernel` that returns null only where an argument is null. Such a function can
    /// replace an operator without making its column nullable.
    pub fn create_null_preserving(
        name: &'static str,
        argument_count: Option<usize>,
        get_return_type: ReturnTypeRule,
        kernel: Kernel,
    ) -> Arc<ScalarUDF> {
        let signature = create_signature(argument_count);
        Arc::new(Self { name, signature, get_return_type, kernel, is_null_preserving: true }.into())
    }
}

fn create_signature(argument_count: Option<usize>) -> Signature {
    match argument_count {
        Some(count) => Signature::any(count, Volatility::Immutable),
        None => Signature::variadic_any(Volatility::Immutable),
    }
}

impl PartialEq for KernelFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for KernelFunction {}

impl Hash for KernelFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for KernelFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, argument_types: &[DataType]) -> Result<DataType> {
        Ok((self.get_return_type)(argument_types))
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let argument_types = Vec::from_iter(call.arg_fields.iter().map(|field| field.data_type().clone()));
        let is_nullable = !self.is_null_preserving || call.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name, self.return_type(&argument_types)?, is_nullable)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&call.args)?;
        let result = (self.kernel)(&arrays, call.return_type())?;
        wrap_result(result, &call.args)
    }
}

/// Returns a scalar if every argument is one.
pub fn wrap_result(result: ArrayRef, arguments: &[ColumnarValue]) -> Result<ColumnarValue> {
    if arguments.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
        ScalarValue::try_from_array(&result, 0).map(ColumnarValue::Scalar)
    } else {
        Ok(ColumnarValue::Array(result))
    }
}
