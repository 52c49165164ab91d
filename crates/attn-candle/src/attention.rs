//! Attention: planned once a step and run once a layer, or all in one call.

#[cfg(feature = "cuda")]
use crate::cuda::Planned;
use crate::ops::{Engine, Ops};
use crate::storages::Storages;
use crate::views::{view, view_as};
use attn_cpu::Cpu;
#[cfg(feature = "cuda")]
use attn_launch::score::{Score, TileScore};
use attn_spec::{Batch, Config, Mistake, Operands, Result};
use candle_core::{DType as Candle, Device, Tensor};
use std::borrow::Borrow;
use std::sync::Arc;

/// One model's attention on one device. A clone is cheap.
///
/// ```
/// use attn_candle::{Attention, Batch, Cache, Plan, view};
/// use candle_core::{Result, Tensor};
///
/// fn layer(attention: &Attention, plan: &Plan, cache: &Cache<Tensor>, q: &Tensor) -> Result<Tensor> {
///     let out = q.zeros_like()?;
///     attention.run(plan, &cache.operands(view(q)?.borrowed(), view(&out)?.borrowed()))?;
///     Ok(out)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    device: Arc<Device>,
    config: Config,
    runner: Runner,
}

#[derive(Clone, Debug)]
enum Runner {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Cuda(Box<attn_launch::Attention<attn_launch::Driver>>),
}

/// A step's batch, and on a GPU its balanced list of work. It serves every layer of the same [`Ops`] whose config
/// [plans alike](Config::plans_like). A clone is cheap, and threads may share one.
///
/// It keeps the batch's tensors. If you rewrite those in place, plan again.
#[derive(Clone, Debug)]
pub struct Plan(Arc<Step>);

#[derive(Debug)]
struct Step {
    /// It is dropped first, and so waits before the batch is freed.
    #[cfg(feature = "cuda")]
    on_gpu: Option<Planned>,
    device: Arc<Device>,
    config: Config,
    batch: Batch<Tensor>,
}

impl Attention {
    /// Checks the config, and on a GPU that its tiles fit.
    pub fn new(ops: &Ops, config: Config) -> Result<Self> {
        config.check()?;
        let runner = match &ops.engine {
            Engine::Cpu(cpu) => Runner::Cpu(*cpu),
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => Runner::Cuda(attn_launch::Attention::new(gpu, config.clone())?.into()),
        };
        Ok(Self { device: ops.device.clone(), config, runner })
    }

    /// What it computes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Plans a step, without waiting for the device. A graph can capture it.
    pub fn plan(&self, batch: &Batch<Tensor>) -> Result<Plan> {
        batch.check(&self.config, |_| usize::MAX)?;
        #[cfg(feature = "cuda")]
        let on_gpu = match &self.runner {
            Runner::Cpu(_) => None,
            Runner::Cuda(attention) => {
                let storages = Storages::new(&self.device);
                let batch = batch.map(storages.number());
                Some(storages.on_cuda(&[], attention.gpu(), |loans| {
                    Planned::new(attention, &self.device, &batch.map(|id| &*loans[*id]))
                })?)
            }
        };
        Ok(Plan(Arc::new(Step {
            device: self.device.clone(),
            config: self.config.clone(),
            batch: batch.clone(),
            #[cfg(feature = "cuda")]
            on_gpu,
        })))
    }

    /// One layer's attention, into `operands.out`.
    pub fn run(&self, Plan(step): &Plan, operands: &Operands<impl Borrow<Tensor>>) -> Result<()> {
        let serves = Arc::ptr_eq(&step.device, &self.device) && step.config.plans_like(&self.config);
        Mistake::Foreign.unless(
            serves,
            "plan",
            "one for another config or `Ops`",
            "one for this attention's",
        )?;
        let storages = Storages::new(&self.device);
        let (batch, operands) = (step.batch.map(storages.number()), operands.map(storages.number()));
        let outputs = Vec::from_iter([&operands.out].into_iter().chain(&operands.lse));
        match &self.runner {
            Runner::Cpu(cpu) => storages.on_cpu(&outputs, |memory| {
                cpu.attend(
                    &self.config,
                    &batch.map(|id| memory.input(*id)),
                    operands.map(|id| memory.slice(*id)),
                )
            }),
            #[cfg(feature = "cuda")]
            Runner::Cuda(attention) => storages.on_cuda(&outputs, attention.gpu(), |loans| {
                let planned = step.on_gpu.as_ref().expect("the device was checked");
                // SAFETY: the step has kept the batch that it was planned for.
                unsafe {
                    planned.run(attention, &batch.map(|id| &*loans[*id]), &operands.map(|id| &*loans[*id]))
                }
            }),
        }
    }

    /// Compiles every kernel that batches of any size and lengths need, and waits for that. It reads and writes no element:
    /// only the kind of keys, the options given, and their types and alignment matter. On the CPU it only checks them.
    pub fn warm_up(&self, batch: &Batch<Tensor>, operands: &Operands<impl Borrow<Tensor>>) -> Result<()> {
        match &self.runner {
            Runner::Cpu(_) => {
                batch.check(&self.config, |_| usize::MAX)?;
                operands.check(&self.config, batch, |_| usize::MAX)
            }
            #[cfg(feature = "cuda")]
            Runner::Cuda(attention) => {
                let storages = Storages::new(&self.device);
                let (batch, operands) = (batch.map(storages.number()), operands.map(storages.number()));
                let outputs = Vec::from_iter([&operands.out].into_iter().chain(&operands.lse));
                storages.on_cuda(&outputs, attention.gpu(), |loans| {
                    attention.warm_up(&batch.map(|id| &*loans[*id]), &operands.map(|id| &*loans[*id]))
                })
            }
        }
    }
}

#[cfg(feature = "cuda")]
impl Attention {
    /// Passes every score through `S`, which reads [`Operands::extras`]. The CPU refuses it.
    pub fn with_score<S: Score>(self) -> Result<Self> {
        self.scored(attn_launch::Attention::with_score::<S>)
    }

    /// The same, for a function that says which tiles it hides or leaves untouched.
    pub fn with_tile_score<S: TileScore>(self) -> Result<Self> {
        self.scored(attn_launch::Attention::with_tile_score::<S>)
    }

    fn scored(
        self,
        with_score: fn(
            attn_launch::Attention<attn_launch::Driver>,
        ) -> attn_launch::Attention<attn_launch::Driver>,
    ) -> Result<Self> {
        let Runner::Cuda(attention) = self.runner else {
            let lack = attn_spec::Lack::Feature(
                "a score function is GPU code: on the CPU, give a mask or a bias".into(),
            );
            return Err(attn_spec::Error::Unsupported(lack));
        };
        Ok(Self { runner: Runner::Cuda(with_score(*attention).into()), ..self })
    }
}

impl Ops {
    /// Any attention in one call: prefill, decode or MLA. It plans each time, so a model's layers are better served by an
    /// [`Attention`].
    pub fn attend(
        &self,
        config: &Config,
        batch: &Batch<Tensor>,
        operands: &Operands<impl Borrow<Tensor>>,
    ) -> Result<()> {
        let attention = Attention::new(self, config.clone())?;
        attention.run(&attention.plan(batch)?, operands)
    }

    /// Attention over `[requests, tokens, heads, size]` tensors, into a new one. Transposed views are not copied.
    /// A u8 tensor holds the 8-bit type that `config` gives it.
    pub fn dense(&self, config: &Config, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        config.check()?;
        let axes = |name, tensor: &Tensor| {
            tensor.dims4().map_err(|_| {
                Mistake::Shape.error(name, format_args!("shape {:?}", tensor.dims()), "four axes")
            })
        };
        let ((requests, len, ..), (_, kv_len, ..)) = (axes("q", q)?, axes("k", k)?);
        let batch = Batch::dense(requests, len, kv_len);
        batch.check(config, |_| 0)?;
        let dtype = if q.dtype().size_in_bytes() == 1 { Candle::BF16 } else { q.dtype() };
        let out = self.output(&[requests, len, config.heads, config.value_size], dtype)?;
        let typed = |tensor: &Tensor, dtype| match tensor.dtype() {
            Candle::U8 => view_as(tensor, dtype),
            _ => view(tensor),
        };
        let (q, k, v) = (
            typed(q, config.query_type)?,
            typed(k, config.cache_type)?,
            typed(v, config.stored_value_type())?,
        );
        self.attend(config, &batch, &Operands::new(q, k, v, view(&out)?))?;
        Ok(out)
    }
}
