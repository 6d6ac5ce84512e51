//! What a Hugging Face feature extractor makes of a waveform: Whisper's log-mel features, or the waveform itself.

use std::f64::consts::TAU;
use std::path::Path;

use itertools::{Itertools, izip};
use realfft::RealFftPlanner;
use serde::{Deserialize, Serialize};

use super::files::read_text;
use crate::error::{Error, InFile, Result};
use crate::tensor::Tensor;

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Whisper keeps this many powers of ten below a clip's loudest band.
const DYNAMIC_RANGE: f32 = 8.0;

/// `preprocessor_config.json`, by the Python class that it names. Keys that are left out have that class's defaults.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "feature_extractor_type")]
pub enum Extractor {
    #[serde(rename = "WhisperFeatureExtractor")]
    LogMel(LogMel),
    #[serde(rename = "Wav2Vec2FeatureExtractor")]
    Waveform(Waveform),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct LogMel {
    sampling_rate: u32,
    feature_size: usize,
    hop_length: usize,
    n_fft: usize,
    /// In seconds.
    chunk_length: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Waveform {
    pub sampling_rate: u32,
    pub do_normalize: bool,
}

impl Default for LogMel {
    fn default() -> Self {
        Self { sampling_rate: 16_000, feature_size: 80, hop_length: 160, n_fft: 400, chunk_length: 30 }
    }
}

impl Default for Waveform {
    fn default() -> Self {
        Self { sampling_rate: 16_000, do_normalize: true }
    }
}

impl Extractor {
    pub fn read(path: &Path) -> Result<Self> {
        let help = "for other features, compute them in Python and name the files with `arrays`";
        let extractor = serde_json::from_str(&read_text(path, MAX_FILE_BYTES)?).in_file(path);
        match extractor.map_err(|error| error.with_help(help))? {
            Self::LogMel(mel) if !mel.is_sound() => {
                Err(Error::new(format!("{}: these sizes give no spectrogram within the limits", path.display()))
                    .with_help("`n_fft` and `feature_size` go up to 4096, and `chunk_length` up to 600"))
            }
            extractor => Ok(extractor),
        }
    }

    pub fn rate(&self) -> u32 {
        match self {
            Self::LogMel(LogMel { sampling_rate, .. }) | Self::Waveform(Waveform { sampling_rate, .. }) => {
                *sampling_rate
            }
        }
    }

    /// The features of one clip, without a batch axis. A shorter clip is padded with silence to `length`, if that is set.
    pub fn extract(&self, mut clip: Vec<f32>, length: Option<usize>) -> Tensor {
        if let Self::Waveform(Waveform { do_normalize: true, .. }) = self {
            let mean_of =
                |term: &dyn Fn(f64) -> f64| clip.iter().map(|&x| term(x.into())).sum::<f64>() / clip.len() as f64;
            let mean = mean_of(&|x| x);
            let deviation = (mean_of(&|x| (x - mean).powi(2)) + 1e-7).sqrt();
            clip.iter_mut().for_each(|x| *x = ((f64::from(*x) - mean) / deviation) as f32);
        }
        clip.resize(length.unwrap_or(clip.len()), 0.0);
        match self {
            Self::LogMel(mel) => mel.spectrogram(&clip),
            Self::Waveform(_) => Tensor::vector(clip),
        }
    }
}

impl LogMel {
    /// The frames of the waveform in one clip.
    pub fn length(&self) -> usize {
        self.chunk_length * self.sampling_rate as usize
    }

    fn is_sound(&self) -> bool {
        (1..=600).contains(&self.chunk_length)
            && (1..=4096).contains(&self.feature_size)
            && (2..=self.length().min(4096)).contains(&self.n_fft)
            && (1..=self.length()).contains(&self.hop_length)
            && self.length() / self.hop_length * self.feature_size <= super::entry::MAX_ELEMENTS
    }

    /// `[bands, frames]`, from Hann windows that are centred on each hop, with the clip mirrored at its ends.
    fn spectrogram(&self, clip: &[f32]) -> Tensor {
        let (size, frames, bands) = (self.n_fft, clip.len() / self.hop_length, self.bands());
        let hann = (0..size).map(|at| 0.5 - 0.5 * (TAU * at as f64 / size as f64).cos() as f32).collect_vec();
        let transform = RealFftPlanner::<f32>::new().plan_fft_forward(size);
        let (mut window, mut spectrum) = (transform.make_input_vec(), transform.make_output_vec());
        let mut levels = vec![0.0; bands.len() * frames];
        for frame in 0..frames {
            for (at, slot, weight) in izip!(frame * self.hop_length.., &mut window, &hann) {
                let at = at.abs_diff(size / 2);
                *slot = weight * clip[at.min(2 * (clip.len() - 1) - at)];
            }
            transform.process(&mut window, &mut spectrum).expect("the transform made its own buffers");
            for (band, weights) in bands.iter().enumerate() {
                let power: f32 = weights.iter().map(|&(bin, weight)| weight * spectrum[bin].norm_sqr()).sum();
                levels[band * frames + frame] = power.max(1e-10).log10();
            }
        }
        let floor = levels.iter().copied().fold(f32::MIN, f32::max) - DYNAMIC_RANGE;
        levels.iter_mut().for_each(|level| *level = level.max(floor) / 4.0 + 1.0);
        Tensor::from_vec([bands.len(), frames], levels)
    }

    /// Each band's bins and their weights: triangles of equal area, evenly spaced on Slaney's mel scale up to 8 kHz.
    fn bands(&self) -> Vec<Vec<(usize, f32)>> {
        // The scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for each factor of 6.4.
        let hertz = |mel: f64| if mel < 15.0 { mel * 1000.0 / 15.0 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) };
        let (top, last) = (15.0 + 27.0 * 8f64.log(6.4), self.n_fft / 2);
        let edges = (0..self.feature_size + 2).map(|edge| hertz(top * edge as f64 / (self.feature_size + 1) as f64));
        let band = |(low, centre, high): (f64, f64, f64)| {
            let weight = |bin: usize| {
                let frequency = f64::from(self.sampling_rate / 2) * bin as f64 / last as f64;
                let height = ((frequency - low) / (centre - low)).min((high - frequency) / (high - centre));
                (height > 0.0).then(|| (bin, (2.0 * height / (high - low)) as f32))
            };
            (0..=last).filter_map(weight).collect()
        };
        edges.tuple_windows().map(band).collect()
    }
}
