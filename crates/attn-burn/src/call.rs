//! One launch. Its arguments are checked at once, by their shapes, and get their memory when Burn comes to it.

use crate::bridge::{Bridge, dtype_of};
use crate::lock::lock;
use crate::queue::{self, Primitive};
use crate::view::{Buffer, Reading, Source, View};
use attn_launch::{DType, Error, Gpu, Mistake, Result, Tensor};
use burn::backend::{Cube, TensorMetadata};
use burn::tensor::{DType as Burn, Shape};
use burn_cubecl::cubecl::{client::Client, server::Handle};
use burn_cubecl::{kernel, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor};
use std::cell::{OnceCell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Where a call will find a tensor.
#[derive(Clone, Debug)]
pub enum Place {
    Input(usize),
    Output(usize),
    Own(Handle),
}

/// A buffer's size for the checks that come before it exists. Burn's tensors always fit theirs.
pub fn any_size<B>(_: &B) -> usize {
    usize::MAX
}

pub struct Call {
    bridge: &'static Bridge,
    inputs: RefCell<Vec<(Primitive, Reading)>>,
    outputs: Vec<(Shape, Burn)>,
    /// Of all that decides which buffers the launch binds.
    kind: RefCell<DefaultHasher>,
}

impl Call {
    pub fn new(bridge: &'static Bridge, kind: impl Hash) -> Self {
        let call = Self { bridge, inputs: RefCell::default(), outputs: Vec::new(), kind: RefCell::default() };
        kind.hash(&mut *call.kind.borrow_mut());
        call
    }

    /// A new tensor, for the launch to fill.
    pub fn output(&mut self, shape: &[usize], dtype: Burn) -> Result<View> {
        self.outputs.push((shape.to_vec().into(), dtype));
        Ok(View::new(Buffer(Source::Output(self.outputs.len() - 1)), dtype_of("out", dtype)?, shape))
    }

    /// Makes the launch come after whatever wrote `token`; and if this is its last use, after its other readers. Gives it a
    /// new one, as its last output, if it `writes`.
    pub fn follow(&mut self, token: Primitive, writes: bool) {
        self.outputs.extend(writes.then(|| (token.shape(), token.dtype())));
        self.inputs.get_mut().push((token, Reading::Elements));
    }

    /// Lends `walk` the function that gives each view its place.
    pub fn place<T>(&self, walk: impl FnOnce(&dyn Fn(&View) -> Tensor<Place>) -> T) -> Result<T> {
        let refusal = OnceCell::<Error>::new();
        let placed = walk(&|view| {
            (view.dtype, view.shape.len(), std::mem::discriminant(&view.buffer.0))
                .hash(&mut *self.kind.borrow_mut());
            view.map(|_| self.place_of(view).map_err(|error| refusal.set(error)).unwrap_or(Place::Output(0)))
        });
        refusal.into_inner().map_or(Ok(placed), Err)
    }

    fn place_of(&self, view: &View) -> Result<Place> {
        let require_here = |is_here| {
            let accepted = format_args!("one on {:?}", self.bridge.device);
            Mistake::Foreign.unless(is_here, "tensor", "one on another device", accepted)
        };
        match &view.buffer.0 {
            Source::Refused(error) => Err(error.clone()),
            Source::Unmade => Err(Mistake::Overlap.error("tensor", "an output", "an input")),
            Source::Output(index) => Ok(Place::Output(*index)),
            Source::Own(bridge, handle) => {
                require_here(std::ptr::eq(*bridge, self.bridge)).map(|()| Place::Own(handle.clone()))
            }
            Source::Burn(tensor, reading) => {
                require_here(tensor.device() == self.bridge.cube)?;
                let dtype = if *reading == Reading::Bytes {
                    DType::Bool
                } else {
                    dtype_of("tensor", tensor.dtype())?
                };
                let is_whole = view.map(|_| ()) == Tensor::new((), dtype, tensor.shape().to_vec());
                Mistake::Layout.unless(
                    is_whole,
                    "tensor",
                    "a view that was changed",
                    "one as `view` gave it",
                )?;
                let mut inputs = self.inputs.borrow_mut();
                inputs.push((tensor.clone(), *reading));
                Ok(Place::Input(inputs.len() - 1))
            }
        }
    }

    /// The inputs' memory, for arguments that outlast a launch. It waits for Burn, but not for the device.
    pub fn resolve(self) -> Bound {
        let inputs = self.inputs.into_inner().into_iter();
        Bound {
            inputs: inputs.map(|(tensor, reading)| readable(queue::resolve(tensor), reading)).collect(),
            outputs: Vec::new(),
        }
    }

    /// Gives the outputs, in their order. A device can refuse a kind of call, so the first of each is awaited.
    pub fn submit(
        self,
        launch: impl Fn(&Gpu<Client>, &Bound) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Outputs> {
        let Self { bridge, inputs, outputs, kind } = self;
        let (inputs, readings): (Vec<_>, Vec<_>) = inputs.into_inner().into_iter().unzip();
        let (kind, shapes) = (kind.into_inner().finish(), outputs.clone());
        let launch = move |inputs: Vec<CubeTensor>| {
            let inputs =
                inputs.into_iter().zip(&readings).map(|(tensor, reading)| readable(tensor, *reading));
            let allocate = |(shape, dtype): &(Shape, Burn)| {
                empty_device_contiguous_dtype(
                    bridge.gpu.executor().clone(),
                    bridge.cube.clone(),
                    shape.clone(),
                    *dtype,
                )
            };
            let bound = Bound { inputs: inputs.collect(), outputs: shapes.iter().map(allocate).collect() };
            launch(&bridge.gpu, &bound).map(|()| bound.outputs)
        };
        let is_new = !lock(&bridge.accepted).contains(&kind);
        let outputs = queue::submit(inputs, outputs, (!is_new).then(|| bridge.failure.clone()), launch)?;
        if is_new {
            lock(&bridge.accepted).insert(kind);
        }
        Ok(Outputs(outputs.into_iter()))
    }
}

/// A tensor that suits its reading, which is seldom a copy, and its strides in what is read.
fn readable(tensor: CubeTensor, reading: Reading) -> (CubeTensor, Vec<usize>) {
    let mut tensor = kernel::untile(tensor);
    if reading == Reading::Rows {
        let run =
            if tensor.meta.shape().iter().last().is_some_and(|size| size.is_multiple_of(8)) { 8 } else { 1 };
        let mut axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
        let fits = axes.next().is_some_and(|(_, stride)| *stride == 1)
            && axes.all(|(len, stride)| *len == 1 || stride.is_multiple_of(run));
        tensor = if fits { tensor } else { kernel::into_contiguous(tensor) };
    }
    let unit = if reading == Reading::Bytes { tensor.dtype.size() } else { 1 };
    let strides = tensor.meta.strides().iter().map(|stride| stride * unit).collect();
    (tensor, strides)
}

/// A call's tensors, with their memory.
pub struct Bound {
    inputs: Vec<(CubeTensor, Vec<usize>)>,
    outputs: Vec<CubeTensor>,
}

impl Bound {
    pub fn view<'a>(&'a self, tensor: &'a Tensor<Place>) -> Tensor<&'a Handle> {
        match &tensor.buffer {
            Place::Input(index) => {
                let (input, strides) = &self.inputs[*index];
                tensor.map(|_| &input.handle).with_strides(strides.clone())
            }
            Place::Output(index) => tensor.map(|_| &self.outputs[*index].handle),
            Place::Own(handle) => tensor.map(|_| handle),
        }
    }
}

pub struct Outputs(std::vec::IntoIter<Primitive>);

impl Outputs {
    pub fn last_primitive(&mut self) -> Primitive {
        self.0.next_back().expect("the call has this output")
    }

    pub fn tensor<const D: usize>(&mut self) -> burn::Tensor<D> {
        burn::Tensor::from_primitive::<Cube>(self.0.next().expect("the call has this output"))
    }
}
