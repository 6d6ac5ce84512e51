//! Samples from sound. The expected features are those of transformers' own extractors.

use std::f64::consts::TAU;

use super::*;

/// 16-bit PCM, with the channels interleaved.
fn wav(rate: u32, channels: u16, frames: &[i16]) -> Vec<u8> {
    let data: &[u8] = bytemuck::cast_slice(frames);
    let sizes =
        [16, 1 | u32::from(channels) << 16, rate, rate * 2 * u32::from(channels), (2 * u32::from(channels)) | 16 << 16];
    let [whole, own] = [36 + data.len() as u32, data.len() as u32].map(u32::to_le_bytes);
    [b"RIFF", &whole[..], b"WAVEfmt ", bytemuck::cast_slice(&sizes), b"data", &own, data].concat()
}

/// Three quarters of a second that rise from 100 Hz, off centre.
fn chirp() -> Vec<u8> {
    let level = |t: f64| (12_000.0 * (TAU * (100.0 * t + 4000.0 * t * t)).sin()).round() as i16 + 1000;
    wav(16_000, 1, &(0..12_000).map(|at| level(f64::from(at) / 16_000.0)).collect_vec())
}

fn tone(rate: u32, hertz: f64) -> Vec<i16> {
    (0..rate).map(|at| (16_384.0 * (TAU * hertz * f64::from(at) / f64::from(rate)).sin()).round() as i16).collect()
}

const FEATURES: &str = "audio = 'a.wav'\npreprocessor = 'p.json'";

#[test]
fn log_mel_features_are_whispers() {
    let cases = [
        (
            80,
            [(0, 0, 1.2883), (3, 0, 1.2458), (40, 20, 1.3076), (66, 60, 0.7925), (79, 75, 0.434), (10, 99, -0.6738)],
            -0.505_905,
        ),
        (
            128,
            [(0, 0, 1.2126), (3, 0, 1.2504), (64, 20, 1.3217), (107, 60, 1.1957), (127, 75, 0.4299), (10, 99, -0.6221)],
            -0.478_612,
        ),
    ];
    for (bands, probes, mean) in cases {
        let folder = Folder::new();
        let config = format!(
            r#"{{"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": {bands}, "chunk_length": 1}}"#
        );
        let sample =
            &folder.write("a.wav", chirp()).write("p.json", config).samples(FEATURES, &float_network(&[OPEN; 3]))[0];
        assert_eq!(sample.inputs[0].shape(), [1, bands, 100]);
        let levels = values(sample, 0);
        for (band, frame, expected) in probes {
            assert!((levels[band * 100 + frame] - expected).abs() < 2e-4, "band {band} of frame {frame}");
        }
        assert!((levels.iter().sum::<f32>() / levels.len() as f32 - mean).abs() < 1e-4);
    }
}

#[test]
fn a_waveform_is_normalized_before_it_is_padded() {
    let network = network(&[("input_values", DType::F32, &[1, 16_000]), ("attention_mask", DType::I64, &[1, OPEN])]);
    let folder = Folder::new();
    folder.write("a.wav", chirp()).write("p.json", r#"{"feature_extractor_type": "Wav2Vec2FeatureExtractor"}"#);
    let sample = &folder.samples(FEATURES, &network)[0];
    for (at, expected) in [(0, -0.002_872), (100, -1.389_913), (11_999, -0.962_923), (12_000, 0.0)] {
        assert!((values(sample, 0)[at] - expected).abs() < 1e-5, "frame {at}");
    }
    assert_eq!(values(sample, 1)[11_999..12_001], [1.0, 0.0]);
}

#[test]
fn any_rate_gives_the_same_tone_and_none_of_what_is_too_high() {
    let (folder, network) = (Folder::new(), float_network(&[1, OPEN]));
    let read = |rate, hertz| {
        values(
            &folder
                .write("a.wav", wav(rate, 1, &tone(rate, hertz)))
                .samples("audio = 'a.wav'\nsample-rate = 16000", &network)[0],
            0,
        )
    };
    let expected = read(16_000, 440.0);
    for rate in [8000, 22_050, 44_100, 48_000] {
        let resampled = read(rate, 440.0);
        assert_eq!(resampled.len(), 16_000);
        // The resampler's delay is taken off in whole frames, which can leave half of one.
        assert!((500..15_500).all(|at| (resampled[at] - expected[at]).abs() < 0.05), "{rate}");
    }
    assert!(read(48_000, 9000.0)[500..15_500].iter().all(|level| level.abs() < 1e-3));
}

#[test]
fn flac_and_a_piped_wav_are_mixed_down_and_cut_into_clips() {
    let (folder, network) = (Folder::new(), float_network(&[1, 1, 24]));
    let mut piped = wav(8000, 2, &(0..64).flat_map(|at| [at * 256, 0]).collect_vec());
    [4, 40].into_iter().for_each(|size| piped[size..size + 4].fill(0xff));
    folder.write("a.flac", include_bytes!("../../../tests/fixtures/ramp.flac")).write("b.WAV", piped);
    let ramp = (0..72).map(|at| if at < 64 { at as f32 / 256.0 } else { 0.0 }).collect_vec();
    for file in ["a.flac", "b.WAV"] {
        let clips = folder.samples(&format!("audio = '{file}'\nsample-rate = 8000"), &network);
        let clips = clips.iter().map(|clip| values(clip, 0)).sorted_by(|a, b| a[0].total_cmp(&b[0]));
        assert_eq!(clips.flatten().collect_vec(), ramp, "{file}");
    }
}

#[test]
fn faults_are_named() {
    let (folder, network) = (Folder::new(), float_network(&[1, OPEN]));
    folder.write("a.wav", chirp()).write("b.mp3", "ID3").write("c.wav", wav(16_000, 1, &[]));
    folder.write("p.json", r#"{"feature_extractor_type": "ASTFeatureExtractor"}"#);
    folder.refuses(FEATURES, &network, "ASTFeatureExtractor");
    folder.refuses("audio = 'a.wav'", &network, "needs one of `preprocessor` and `sample-rate`");
    folder.refuses("audio = 'a.wav'\nsample-rate = 16", &network, "in hertz");
    folder.refuses("audio = 'b.mp3'\nsample-rate = 8000", &network, "b.mp3: this is no WAV or FLAC file");
    folder.refuses("audio = 'c.wav'\nsample-rate = 8000", &network, "c.wav: the file has no sound");
    folder.refuses("audio = 'a.wav'\nsample-rate = 8000\nprompt = [1]", &network, "both an `encoder` and a `prompt`");
    folder.survives_mutation("d.wav", &wav(8000, 2, &[7; 16]), "audio = 'd.wav'\nsample-rate = 8000", &network);
}
