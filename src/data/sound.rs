//! Decodes a WAV or FLAC file into one channel at a given rate.

use std::io::{Cursor, ErrorKind};

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use super::entry::MAX_ELEMENTS;
use crate::error::{Error, Result, bail};

/// The rates that files and networks may have, in hertz.
pub const RATES: std::ops::RangeInclusive<u32> = 1000..=768_000;
/// The frames that the resampler takes at a time. Longer blocks give a steeper filter.
const BLOCK: usize = 4096;

/// The mean of a file's channels, from -1 to 1.
pub fn decode(bytes: Vec<u8>, rate: u32) -> Result<Vec<f32>> {
    let unreadable = |cause: Fault| {
        Error::new(format!("this is no WAV or FLAC file that can be read ({cause})"))
            .with_help("convert it to FLAC, or to WAV with PCM or float samples")
    };
    let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
    let probed = symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default());
    let mut file = probed.map_err(unreadable)?;
    let track = file.default_track(TrackType::Audio).and_then(|track| track.codec_params.as_ref()?.audio());
    let Some((codec, own_rate)) = track.and_then(|codec| Some((codec, codec.sample_rate?))) else {
        bail!("the file has no sound");
    };
    if !RATES.contains(&own_rate) {
        bail!("its rate of {own_rate} Hz is outside {} to {} Hz", RATES.start(), RATES.end());
    }
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default()).map_err(unreadable)?;
    let (mut waveform, mut frames) = (Vec::new(), Vec::<f32>::new());
    loop {
        let packet = match file.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A WAV file that was written to a pipe claims more data than it has.
            Err(Fault::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => break,
            Err(cause) => return Err(unreadable(cause)),
        };
        let decoded = decoder.decode(&packet).map_err(unreadable)?;
        let channels = decoded.spec().channels().count().max(1);
        decoded.copy_to_vec_interleaved(&mut frames);
        waveform.extend(frames.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
        if waveform.len() * rate.div_ceil(own_rate) as usize > MAX_ELEMENTS {
            bail!("the sound is longer than the limit of {MAX_ELEMENTS} frames");
        }
    }
    if waveform.is_empty() {
        bail!("the file has no sound");
    }
    if own_rate == rate { Ok(waveform) } else { resample(&waveform, own_rate, rate) }
}

fn resample(waveform: &[f32], from: u32, to: u32) -> Result<Vec<f32>> {
    let window = rubato::WindowFunction::BlackmanHarris2;
    let mut resampler =
        Fft::new_custom(from as usize, to as usize, BLOCK, 1, 1, window, FixedSync::Both).map_err(Error::new)?;
    let input = InterleavedSlice::new(waveform, 1, waveform.len()).map_err(Error::new)?;
    Ok(resampler.process_all(&input, waveform.len(), None).map_err(Error::new)?.take_data())
}
