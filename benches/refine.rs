//! Times the library on a network with one 224x224 image input: `cargo bench --bench refine -- NETWORK`.

use std::time::Instant;

use ndarray::Array4;
use quantline::settings::Effort;
use quantline::{Input, Network, Quantizer, Settings};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SAMPLES: usize = 128;

fn main() -> quantline::Result<()> {
    let Some(path) = std::env::args().nth(1).filter(|path| !path.starts_with('-')) else { return Ok(()) };
    let mut settings = Settings::default();
    settings.quantize.effort = Effort::Fast;
    settings.accuracy.min_sqnr_db = Some(f64::NEG_INFINITY);
    let mut random = fastrand::Rng::with_seed(0);
    let samples: Vec<_> =
        (0..SAMPLES).map(|_| Array4::from_shape_simple_fn((1, 3, 224, 224), || random.f32())).collect();

    let start = Instant::now();
    let mut quantizer = Quantizer::new(Network::load(path)?, &settings)?;
    samples.iter().try_for_each(|sample| quantizer.refine([Input::new(0, sample.view())]))?;
    quantizer.export()?;
    println!("{SAMPLES} refine calls and an export: {:.2?}", start.elapsed());
    Ok(())
}
