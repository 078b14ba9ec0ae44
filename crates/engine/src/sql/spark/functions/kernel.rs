//! Runs the implementation of a Spark function as a DataFusion function.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, Int64Array, ListArray, ListBuilder,
    StringBuilder, UInt32Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{cast_with_options, take};
use arrow::datatypes::{DataType, Field, Int32Type, IntervalYearMonthType};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::row::{Row, Rows};
use crate::sql::functions::kernel::{STRICT, wrap_result};
use crate::sql::spark::errors::create_overflow_error;
use crate::sql::spark::types::MONTH_INTERVAL;

/// Computes the result for a row in which no argument is null.
type RowKernel<T> = fn(&Row<'_>) -> Result<Option<T>>;
pub type TextResult<'a> = Result<Option<Cow<'a, str>>>;

#[derive(Clone, Copy)]
pub enum Body {
    /// A Spark expression, in which `$1` is the first argument.
    Template(&'static str),
    /// A function of the crate `datafusion-spark`.
    Library(&'static str),
    /// One of DataFusion's own functions, which has Spark's values for the signature.
    Builtin(&'static str),
    /// Takes the arguments and the return type.
    Batch(fn(&[ArrayRef], &DataType) -> Result<ArrayRef>),
    /// Gives an integer, or the integer by which a date, timestamp or interval is stored.
    Integer(RowKernel<i64>),
    /// Like `Integer`, and also gives the unscaled value of a decimal.
    Exact(RowKernel<i128>),
    Float(RowKernel<f64>),
    Boolean(RowKernel<bool>),
    Text(for<'a> fn(&Row<'a>) -> TextResult<'a>),
    Texts(for<'a> fn(&Row<'a>) -> Result<Vec<&'a str>>),
    /// Gives an index in the elements or the map values of the first argument.
    Element(RowKernel<usize>),
    /// Gives an array by the indexes of its elements in those of the first argument.
    Elements(RowKernel<Vec<usize>>),
}

type FunctionsByName = HashMap<String, Arc<ScalarUDF>>;

static LIBRARY_FUNCTIONS: LazyLock<FunctionsByName> =
    LazyLock::new(|| index_functions(datafusion_spark::all_default_scalar_functions()));
static BUILTIN_FUNCTIONS: LazyLock<FunctionsByName> =
    LazyLock::new(|| index_functions(SessionStateDefaults::default_scalar_functions()));
static ANSI_OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::default();
    options.execution.enable_ansi_mode = true;
    Arc::new(options)
});

fn index_functions(functions: Vec<Arc<ScalarUDF>>) -> FunctionsByName {
    functions.into_iter().map(|function| (function.name().to_owned(), function)).collect()
}

/// Its last argument is a null of its return type, so that a serialized call needs only the name.
struct Kernel {
    name: String,
    signature: Signature,
    body: Body,
}

/// The prefix keeps the name apart from DataFusion's, since executors look functions up by name.
pub fn create_function(kernel_name: &str, body: Body) -> Arc<ScalarUDF> {
    let name = format!("spark_{}", kernel_name.replace(' ', "_"));
    Arc::new(Kernel { name, signature: Signature::variadic_any(Volatility::Immutable), body }.into())
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.name)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, argument_types: &[DataType]) -> Result<DataType> {
        Ok(argument_types.last().cloned().unwrap_or(DataType::Null))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = &call.args[..call.args.len() - 1];
        let is_constant = arguments.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        let row_count = if is_constant { 1 } else { call.number_rows };
        let result = self.compute_array(arguments, row_count, call.return_type())?;
        wrap_result(convert_result(&result, call.return_type())?, arguments)
    }
}

impl Kernel {
    fn compute_array(&self, arguments: &[ColumnarValue], row_count: usize, result_type: &DataType) -> Result<ArrayRef> {
        let create_rows = || Rows::new(arguments, row_count, result_type, self.name.contains("try_"));
        Ok(match self.body {
            Body::Template(_) => return internal_err!("`{}` has no kernel", self.name),
            Body::Library(name) => invoke_function(&LIBRARY_FUNCTIONS, name, arguments, row_count)?,
            Body::Builtin(name) => invoke_function(&BUILTIN_FUNCTIONS, name, arguments, row_count)?,
            Body::Batch(kernel) => kernel(&ColumnarValue::values_to_arrays(arguments)?, result_type)?,
            Body::Integer(kernel) => Arc::new(create_rows()?.map(kernel).collect::<Result<Int64Array>>()?),
            Body::Exact(kernel) => compute_exact_array(&create_rows()?, kernel, result_type)?,
            Body::Float(kernel) => Arc::new(create_rows()?.map(kernel).collect::<Result<Float64Array>>()?),
            Body::Boolean(kernel) => Arc::new(create_rows()?.map(kernel).collect::<Result<BooleanArray>>()?),
            Body::Text(kernel) => {
                let mut builder = StringBuilder::with_capacity(row_count, 0);
                create_rows()?.map(kernel).try_for_each(|text| text.map(|text| builder.append_option(text)))?;
                Arc::new(builder.finish())
            }
            Body::Texts(kernel) => {
                let mut builder = ListBuilder::new(StringBuilder::new());
                for texts in create_rows()?.map(|row| kernel(row).map(Some)) {
                    builder.append_option(texts?.map(|texts| texts.into_iter().map(Some)));
                }
                Arc::new(builder.finish())
            }
            Body::Element(kernel) => {
                let rows = create_rows()?;
                let indexes = rows.map(|row| Ok(kernel(row)?.map(|index| index as u32)));
                take(rows.get_elements(0), &indexes.collect::<Result<UInt32Array>>()?, None)?
            }
            Body::Elements(kernel) => {
                let rows = create_rows()?;
                build_list_array(rows.get_elements(0), rows.map(kernel).collect::<Result<_>>()?)?
            }
        })
    }
}

fn compute_exact_array(rows: &Rows<'_>, kernel: RowKernel<i128>, result_type: &DataType) -> Result<ArrayRef> {
    let range = match *result_type {
        DataType::Decimal128(precision, _) => 1 - 10_i128.pow(precision.into())..10_i128.pow(precision.into()),
        _ => {
            let limit = 1_i128 << (8 * result_type.primitive_width().unwrap_or(8) - 1);
            -limit..limit
        }
    };
    let values = rows.map(|row| match kernel(row)? {
        Some(value) if !range.contains(&value) => Err(create_overflow_error()),
        value => Ok(value),
    });
    if result_type.is_decimal() {
        return Ok(Arc::new(values.collect::<Result<Decimal128Array>>()?.with_data_type(result_type.clone())));
    }
    Ok(Arc::new(values.map(|value| Ok(value?.map(|value| value as i64))).collect::<Result<Int64Array>>()?))
}

/// Returns one array for each of `lists`, which has indexes in `elements`.
pub fn build_list_array(elements: &dyn Array, lists: Vec<Option<Vec<usize>>>) -> Result<ArrayRef> {
    let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
    let indexes = UInt32Array::from_iter_values(lists.iter().flatten().flatten().map(|&index| index as u32));
    let field = Arc::new(Field::new("element", elements.data_type().clone(), true));
    let nulls = lists.iter().map(Option::is_some).collect();
    Ok(Arc::new(ListArray::try_new(field, offsets, take(elements, &indexes, None)?, Some(nulls))?))
}

/// Gives `values` the `result_type` that they stand for.
pub fn convert_result(values: &ArrayRef, result_type: &DataType) -> Result<ArrayRef> {
    if matches!(result_type, &(DataType::Date32 | MONTH_INTERVAL)) && values.data_type().is_integer() {
        let integers = cast_with_options(values, &DataType::Int32, &STRICT)?;
        return Ok(match result_type {
            DataType::Date32 => cast_with_options(&integers, result_type, &STRICT)?,
            _ => Arc::new(integers.as_primitive::<Int32Type>().reinterpret_cast::<IntervalYearMonthType>()),
        });
    }
    Ok(cast_with_options(values, result_type, &STRICT)?)
}

/// Calls the function `name` of `functions`, with the argument types that its signature asks for.
fn invoke_function(
    functions: &FunctionsByName,
    name: &str,
    arguments: &[ColumnarValue],
    row_count: usize,
) -> Result<ArrayRef> {
    let function = functions.get(name).ok_or_else(|| internal_datafusion_err!("there is no function `{name}`"))?;
    let fields = Vec::from_iter(arguments.iter().map(|value| Arc::new(Field::new("", value.data_type(), true))));
    let arg_fields = fields_with_udf(&fields, function.as_ref())?;
    let args = arguments.iter().zip(&arg_fields).map(|(value, field)| value.cast_to(field.data_type(), None));
    let args = args.collect::<Result<Vec<_>>>()?;
    let scalars = args.iter().map(|value| if let ColumnarValue::Scalar(scalar) = value { Some(scalar) } else { None });
    let return_arguments = ReturnFieldArgs { arg_fields: &arg_fields, scalar_arguments: &Vec::from_iter(scalars) };
    let return_field = function.return_field_from_args(return_arguments)?;
    let config_options = ANSI_OPTIONS.clone();
    let call = ScalarFunctionArgs { args, arg_fields, number_rows: row_count, return_field, config_options };
    function.invoke_with_args(call)?.into_array(row_count)
}
