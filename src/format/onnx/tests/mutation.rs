//! Damaged files cause no panic, and those that still load can be written and read again.

use super::*;

#[test]
fn any_bytes_are_refused_or_survive_a_round_trip() {
    let choice = branching("b = If p", body([op("t = Abs a")], "t"), body([], "a"));
    let calling =
        file(main_graph([op("y = local.F x c")], "y")).message(model::FUNCTIONS, definition("b = F a p", [choice]));
    let seeds = [writing::annotated(), inference::every_case(), calling].map(Draft::into_bytes);
    let mut random = fastrand::Rng::with_seed(1);
    let mut loaded = 0;
    for seed in seeds.iter().cycle().take(6000) {
        let mut bytes = seed.to_vec();
        for _ in 0..random.usize(1..4) {
            let (place, other) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            bytes[place] = match random.u8(..4) {
                0 => random.u8(..),
                1 => random.u8(..8),
                2 => bytes[place] ^ 1 << random.u8(..8),
                _ => bytes[other],
            };
        }
        if let Ok(network) = decode(bytes.into(), None) {
            loaded += 1;
            assert_eq!(reread(&network).main().outputs.len(), network.main().outputs.len());
        }
    }
    assert!(loaded > 300, "only {loaded} files got past the parser");
}
