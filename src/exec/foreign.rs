//! Hands the operators that have no kernel here to rten, one node at a time.

mod size;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};

use rten::{Model, ModelOptions, RunOptions, ThreadPool, ValueOrView, ValueView};
use rten_tensor::{AsView, Layout as _, TensorView};

use super::array::{Array, Item};
use crate::error::{Error, Result, bail};
use crate::format;
use crate::ir::{Format, Network, Node, Value};
use crate::tensor::{DType, Element, Tensor};

/// A node as an rten model whose inputs may have any shape.
pub struct Foreign {
    model: Model,
    node: Node,
}

/// A network of this node alone, with an untyped input or output for each slot that it fills.
pub fn isolate(node: &Node, opsets: &BTreeMap<String, i64>) -> Network {
    let mut network = Network::new(Format::Onnx);
    network.opsets = opsets.clone();
    let mut copy = Node { name: String::new(), extra: Default::default(), ..node.clone() };
    // rten counts omitted inputs at the end against an operator's most.
    copy.inputs.truncate(copy.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    for (index, value) in copy.inputs.iter_mut().chain(&mut copy.outputs).flatten().enumerate() {
        *value = network.add_value(Value { name: format!("v{index}"), ..Value::default() });
    }
    let main = &mut network.graphs[0];
    (main.inputs, main.outputs) = (copy.input_values().collect(), copy.output_values().collect());
    main.nodes.push(copy);
    network
}

impl Foreign {
    pub fn new(node: &Node, opsets: &BTreeMap<String, i64>) -> Result<Self> {
        if node.bodies().next().is_some() {
            bail!("this form of control flow is not supported");
        }
        // rten has no 64-bit types to reinterpret.
        if node.is("BitCast") {
            bail!("no such operator");
        }
        let file = format::onnx::encode(&isolate(node, opsets), "")?.main.concat();
        let model = catch_panic(|| {
            ModelOptions::with_all_ops().enable_optimization(false).load(file).map_err(|cause| {
                match cause.to_string().rsplit_once("operator error: ") {
                    Some((_, reason)) if reason.contains("operator not supported") => Error::new("no such operator"),
                    Some((_, reason)) => Error::new(reason),
                    None => Error::new(cause),
                }
            })
        })?;
        Ok(Self { model, node: node.clone() })
    }

    /// Takes the node's inputs and the declared type of each output. Omitted inputs and outputs are in neither list.
    pub fn run(self: &Arc<Self>, inputs: Vec<Item>, dtypes: Vec<Option<DType>>) -> Result<Vec<Item>> {
        size::check(&self.node, &inputs)?;
        let foreign = Arc::clone(self);
        in_own_pool(move |pool| foreign.run_here(&inputs, &dtypes, pool))
    }

    fn run_here(&self, inputs: &[Item], dtypes: &[Option<DType>], pool: &Arc<ThreadPool>) -> Result<Vec<Item>> {
        let mut narrowed: Vec<_> = inputs.iter().map(narrow).collect::<Result<_>>()?;
        // rten counts a negative position from one past the end.
        if let ("SequenceInsert", [Item::Sequence(sequence), _, position]) = (self.node.op.as_str(), &mut narrowed[..])
            && let [back @ i64::MIN..0] = position.array()?.integers()?[..]
        {
            *position = Item::Array(Tensor::scalar((sequence.len() as i64 + back) as i32).into());
        }
        let outputs = self.run_model(&narrowed, pool)?;
        self.refuse_overflow(&narrowed, pool)?;
        // Where no type is declared, rten's int32 stands for that of the first input, or else for int64.
        let first = inputs.first().and_then(|item| item.array().ok()).map(|array| array.dtype);
        let counts = matches!(self.node.op.as_str(), "NonZero" | "TopK");
        let integer = match self.node.op.as_str() {
            "IsInf" | "IsNaN" => DType::Bool,
            _ => first.filter(|dtype| !dtype.is_float() && !counts).unwrap_or(DType::I64),
        };
        outputs.into_iter().zip(dtypes).map(|(value, dtype)| from_rten(value, dtype.unwrap_or(integer))).collect()
    }

    fn run_model(&self, inputs: &[Item], pool: &Arc<ThreadPool>) -> Result<Vec<rten::Value>> {
        let fed = self.model.input_ids().iter().copied().zip(inputs.iter().map(to_rten)).collect();
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(pool)));
        // The message opens with the node's name, which is empty here.
        let reason = |cause: rten::RunError| Error::new(cause.to_string().trim_start_matches("operator \"\" failed: "));
        self.model.run(fed, self.model.output_ids(), Some(options)).map_err(reason)
    }

    /// rten's integers wrap at 32 bits without notice. Running the node again on floats shows whether they did.
    fn refuse_overflow(&self, inputs: &[Item], pool: &Arc<ThreadPool>) -> Result<()> {
        let data_inputs = match self.node.op.as_str() {
            "ReduceSum" | "ReduceProd" | "ReduceL1" | "ReduceSumSquare" | "CumSum" => 1,
            "MatMul" | "Gemm" | "Einsum" | "Sum" | "Pow" => inputs.len(),
            _ => return Ok(()),
        };
        if !matches!(inputs.first(), Some(Item::Array(array)) if array.dtype == DType::I32) {
            return Ok(());
        }
        let mut floats = inputs.to_vec();
        for item in &mut floats[..data_inputs] {
            *item = Item::Array(item.array()?.cast(DType::F32)?);
        }
        for output in self.run_model(&floats, pool)? {
            if from_rten(output, DType::I32)?.array()?.floats()?.iter().any(|value| value.abs() > 2e9) {
                bail!("this operator cannot give integers beyond 32 bits");
            }
        }
        Ok(())
    }
}

/// The item in standard layout, aligned, and of one of the four types that rten has.
fn narrow(item: &Item) -> Result<Item> {
    let Item::Array(array) = item else { return Ok(item.clone()) };
    let array = array.arranged(false)?;
    let mut narrowed = match array.dtype {
        DType::I8 | DType::U8 => array.into_owned(),
        dtype if dtype.is_float() => array.cast(DType::F32)?,
        _ => {
            let narrowed: Result<Vec<i32>, _> = array.integers()?.into_iter().map(i32::try_from).collect();
            let narrowed = narrowed.map_err(|_| Error::new("this operator cannot take integers beyond 32 bits"))?;
            Tensor::from_vec(array.shape(), narrowed).into()
        }
    };
    if !narrowed.bytes().as_ptr().cast::<f32>().is_aligned() {
        narrowed.settle();
    }
    Ok(Item::Array(narrowed))
}

fn to_rten(item: &Item) -> ValueOrView<'_> {
    fn view<T: Element>(array: &Array) -> TensorView<'_, T> {
        let data = if array.count() == 0 { &[] } else { bytemuck::cast_slice(array.bytes()) };
        TensorView::from_data(array.shape(), data)
    }
    ValueOrView::View(match item {
        Item::Sequence(sequence) => ValueView::Sequence(sequence),
        Item::Array(array) => match array.dtype {
            DType::I8 => ValueView::Int8Tensor(view(array)),
            DType::U8 => ValueView::UInt8Tensor(view(array)),
            DType::I32 => ValueView::Int32Tensor(view(array)),
            _ => ValueView::FloatTensor(view(array)),
        },
    })
}

/// `integer` is the type that an int32 result stands for.
fn from_rten(value: rten::Value, integer: DType) -> Result<Item> {
    fn array<T: Element>(tensor: rten_tensor::Tensor<T>) -> Array {
        Tensor::from_vec(tensor.shape().to_vec(), tensor.into_data()).into()
    }
    Ok(Item::Array(match value {
        rten::Value::FloatTensor(tensor) => array(tensor),
        // The maximum of no truth values comes back as the lowest integer.
        rten::Value::Int32Tensor(tensor) if integer == DType::Bool => {
            array(tensor.map(|&truth| truth.max(0))).cast(integer)?
        }
        rten::Value::Int32Tensor(tensor) => array(tensor).cast(integer)?,
        rten::Value::Int8Tensor(tensor) => array(tensor),
        rten::Value::UInt8Tensor(tensor) => array(tensor),
        rten::Value::Sequence(sequence) => return Ok(Item::Sequence(Arc::new(sequence))),
        _ => bail!("the result is of an unknown type"),
    }))
}

type Job = Box<dyn FnOnce(&Arc<ThreadPool>) + Send>;

/// Runs a job in a one-thread pool that belongs to the calling thread.
///
/// rten runs only inside a pool of its own. A rayon worker that entered that directly would take up
/// other samples while it waits, without bound, so it waits on a channel instead.
fn in_own_pool<T: Send + 'static>(job: impl FnOnce(&Arc<ThreadPool>) -> Result<T> + Send + 'static) -> Result<T> {
    thread_local! {
        static JOBS: std::io::Result<mpsc::Sender<Job>> = {
            let (sender, jobs) = mpsc::channel::<Job>();
            let serve = move || {
                let pool = Arc::new(ThreadPool::with_num_threads(1));
                pool.run(|| jobs.into_iter().for_each(|job| job(&pool)));
            };
            std::thread::Builder::new().spawn(serve).map(|_| sender)
        };
    }
    let (sender, result) = mpsc::channel();
    let job: Job = Box::new(move |pool| drop(sender.send(catch_panic(|| job(pool)))));
    JOBS.with(|jobs| jobs.as_ref().map_err(Error::new)?.send(job).map_err(Error::new))?;
    result.recv().map_err(Error::new)?
}

thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });

/// Keeps the panics that become errors off the terminal. The panic hook belongs to the whole process, so only a
/// program's `main` may call this.
pub fn hide_caught_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !IS_CATCHING.get() {
            report(info);
        }
    }));
}

/// Turns a panic into an error, because rten panics on some inputs of the wrong shape.
fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    IS_CATCHING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(false);
    result.unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref().copied());
        bail!("the inputs do not fit the operator: {}", message.unwrap_or("no reason is given"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_and_the_pool_lives_on() {
        let error = in_own_pool::<()>(|_| panic!("index {} is out of bounds", 7)).unwrap_err();
        assert_eq!(error.to_string(), "the inputs do not fit the operator: index 7 is out of bounds");
        assert_eq!(in_own_pool(|_| Ok(IS_CATCHING.get())).ok(), Some(true));
        assert!(!IS_CATCHING.get());
    }
}
