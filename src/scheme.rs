//! Quantization schemes: from a range to a scale and offset, and from a value to its code.

use serde::{Deserialize, Serialize};

use crate::error::{Result, bail};
use crate::tensor::DType;

/// How a tensor's numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Scheme {
    /// Unsigned 8 bits with a zero point.
    QAsymmU8,
    /// Signed 8 bits with a zero point.
    QAsymmS8,
    /// Signed 8 bits, symmetric about zero.
    QSymmS8,
    /// Signed 16 bits, symmetric about zero.
    QSymmS16,
    /// Unsigned 16 bits with a zero point.
    QAsymmU16,
    /// IEEE half precision.
    Float16,
    /// Not quantized.
    Float32,
}

/// A closed interval of real values.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Range {
    /// The lower end.
    pub min: f32,
    /// The upper end.
    pub max: f32,
}

/// The affine map `real = scale * (code - offset)` onto an integer scheme's codes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Params {
    /// The scheme whose storage type bounds the codes.
    pub scheme: Scheme,
    /// The real distance between neighbouring codes.
    pub scale: f32,
    /// The code of zero.
    pub offset: i32,
}

/// What a simulation does to a tensor that a runtime would hold in fewer bits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rounding {
    /// To the nearest code, ties to even, and back.
    Fixed(Params),
    /// As `Fixed`, to 8 bits over the own extent of each run of so many elements, or of the whole tensor.
    Runtime(Option<usize>),
    /// To symmetric 8 bits over the own extent of each block of `size` elements, in rows of `width`.
    Blocks { width: usize, size: usize },
    /// Moves each value away from this one, by the small amount that a second input gives for each channel. Before a
    /// `Fixed` rounding, that decides ties and near ties as a fixed-point kernel does.
    AwayFrom(f32),
    /// To half precision and back.
    Half,
    /// To the output's scale by a fixed-point multiplier and a shift, each of which rounds.
    FixedPoint(Rescaling),
    /// To the output's scale by a factor with 8 bits after the point, with ties up.
    ShortFactor(Rescaling),
    /// To the exponential of a second input, as a 16-bit kernel interpolates it from a table.
    ExpTable(Rescaling),
    /// Multiplies by a factor close to 1.
    Gain(f32),
}

/// The scales between which an integer kernel of one input works.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rescaling {
    pub from: f32,
    pub to: f32,
    /// The positive factor that the operator applies to negative inputs.
    pub slope: f32,
    /// How many inputs each result is the mean of.
    pub terms: usize,
}

impl Rescaling {
    /// From input codes to output codes, below and above zero.
    pub(crate) fn factors(self) -> [f64; 2] {
        [self.slope, 1.0].map(|slope| f64::from(self.from) * f64::from(slope) / f64::from(self.to))
    }
}

impl Range {
    /// Contains nothing, and leaves any range unchanged in a union.
    pub(crate) const EMPTY: Self = Self::of(f32::INFINITY, f32::NEG_INFINITY);

    /// Fails unless both ends are finite and in order.
    pub fn new(min: f32, max: f32) -> Result<Self> {
        if !(min.is_finite() && max.is_finite()) {
            bail!("the range {min}..{max} is not finite");
        }
        if min > max {
            bail!("the range's minimum {min} is above its maximum {max}");
        }
        Ok(Self { min, max })
    }

    pub(crate) const fn of(min: f32, max: f32) -> Self {
        Self { min, max }
    }

    pub(crate) fn is_empty(self) -> bool {
        self.min > self.max
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self::of(self.min.min(other.min), self.max.max(other.max))
    }

    pub(crate) fn magnitude(self) -> f32 {
        if self.is_empty() { 0.0 } else { self.min.abs().max(self.max.abs()) }
    }
}

impl Scheme {
    /// Whether values are stored as codes with a scale, which needs a range. The codes need not be integers.
    pub(crate) fn is_quantized(self) -> bool {
        !matches!(self, Self::Float16 | Self::Float32)
    }

    /// Whether the codes are evenly spaced integers.
    pub(crate) fn is_integer(self) -> bool {
        !self.dtype().is_float()
    }

    pub(crate) fn is_symmetric(self) -> bool {
        matches!(self, Self::QSymmS8 | Self::QSymmS16)
    }

    pub(crate) fn is_16_bit_integer(self) -> bool {
        matches!(self, Self::QSymmS16 | Self::QAsymmU16)
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::QAsymmU8 => DType::U8,
            Self::QAsymmS8 | Self::QSymmS8 => DType::I8,
            Self::QSymmS16 => DType::I16,
            Self::QAsymmU16 => DType::U16,
            Self::Float16 => DType::F16,
            Self::Float32 => DType::F32,
        }
    }

    /// The lowest and highest code of an integer scheme's storage type.
    pub(crate) fn codes(self) -> (i32, i32) {
        match self.dtype() {
            DType::U8 => (0, 255),
            DType::I8 => (-128, 127),
            DType::U16 => (0, 65535),
            _ => (-32768, 32767),
        }
    }

    /// The scale and offset for a range, bit for bit as Arm NN computes them.
    ///
    /// The range is stretched to contain zero, and 0..0 counts as 0..1. A range so small that
    /// Arm NN's scale would be zero gets the smallest normal one.
    pub fn params(self, range: Range) -> Result<Params> {
        if !self.is_integer() {
            bail!("{self} has no scale or offset");
        }
        Ok(self.params_of_valid(Range::new(range.min, range.max)?))
    }

    /// [`Self::params`] for an integer scheme and a finite range.
    pub(crate) fn params_of_valid(self, range: Range) -> Params {
        let min = f64::from(range.min).min(0.0);
        let max = if range.magnitude() == 0.0 { 1.0 } else { f64::from(range.max).max(0.0) };
        let (lowest, highest) = self.codes();
        // The order of these operations decides the ties that symmetric ranges sit on.
        let (scale, offset) = if self.is_symmetric() {
            (max.max(-min) / f64::from(highest), 0)
        } else {
            let steps = f64::from(highest - lowest);
            let scale = (max - min) / steps;
            (scale, (-min / scale).clamp(0.0, steps).round() as i32 + lowest)
        };
        let scale = if scale as f32 == 0.0 { f32::MIN_POSITIVE } else { scale as f32 };
        Params { scheme: self, scale, offset }
    }
}

impl std::fmt::Display for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl Params {
    /// The nearest code, with ties to even as ONNX specifies, saturated to the storage type.
    pub fn quantize(self, value: f32) -> i32 {
        let (lowest, highest) = self.scheme.codes();
        ((value / self.scale).round_ties_even() + self.offset as f32).clamp(lowest as f32, highest as f32) as i32
    }

    /// The real value of a code.
    pub fn dequantize(self, code: i32) -> f32 {
        (code - self.offset) as f32 * self.scale
    }

    /// The values that the codes span.
    pub(crate) fn span(self) -> Range {
        let (lowest, highest) = self.scheme.codes();
        Range::of(self.dequantize(lowest), self.dequantize(highest))
    }
}

/// Arm NN's FakeQuantization layer: each value's unsigned 8-bit code over `range`, as a float.
///
/// Unlike the schemes, it does not stretch the range to contain zero, truncates the offset and
/// rounds ties away from zero.
///
/// ```
/// # use quantline::{Range, fake_quantization};
/// let codes = fake_quantization(ndarray::array![0.0, 1.0, 6.0].view(), Range::new(0.0, 6.0)?)?;
/// assert_eq!(codes, ndarray::array![0.0, 43.0, 255.0]);
/// # Ok::<(), quantline::Error>(())
/// ```
pub fn fake_quantization<D: ndarray::Dimension>(
    values: ndarray::ArrayView<'_, f32, D>,
    range: Range,
) -> Result<ndarray::Array<f32, D>> {
    let Range { min, max } = Range::new(range.min, range.max)?;
    let scale = (max - min) / 255.0;
    if !(scale > 0.0 && scale.is_finite()) {
        bail!("the range {min}..{max} cannot be divided into 255 steps");
    }
    let offset = (-min * 255.0 / (max - min)).trunc();
    Ok(values.mapv(|value| ((value / scale).round() + offset).clamp(0.0, 255.0)))
}
