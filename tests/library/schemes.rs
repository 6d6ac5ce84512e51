//! Scheme arithmetic against values from the real Arm NN.

use ndarray::array;
use quantline::{Range, Scheme, fake_quantization};

const SCHEMES: [Scheme; 4] = [Scheme::QAsymmU8, Scheme::QAsymmS8, Scheme::QSymmS8, Scheme::QSymmS16];

#[test]
fn scales_and_offsets_are_arm_nns_bit_for_bit() {
    let rows: Vec<_> = include_str!("armnn_schemes.txt").lines().filter(|row| !row.starts_with('#')).collect();
    assert_eq!(rows.len(), 204);
    for row in rows {
        let fields: Vec<_> = row.split(' ').collect();
        let range = Range { min: fields[0].parse().unwrap(), max: fields[1].parse().unwrap() };
        if fields.len() == 2 {
            assert!(SCHEMES.iter().all(|scheme| scheme.params(range).is_err()), "{row}");
        }
        for (scheme, expected) in SCHEMES.iter().zip(fields[2..].chunks(2)) {
            let params = scheme.params(range).unwrap();
            // Arm NN lets a tiny range's scale underflow to zero, which no runtime can divide by.
            let bits =
                Some(expected[0].parse().unwrap()).filter(|&bits| bits != 0).unwrap_or(f32::MIN_POSITIVE.to_bits());
            assert_eq!((params.scale.to_bits(), params.offset), (bits, expected[1].parse().unwrap()), "{scheme} {row}");
        }
    }
}

#[test]
fn values_round_to_even_and_saturate_to_the_storage_type() {
    let params = Scheme::QSymmS8.params(Range::new(-127.0, 127.0).unwrap()).unwrap();
    assert_eq!([0.5, 1.5, -2.5, 300.0, -300.0].map(|value| params.quantize(value)), [0, 2, -2, 127, -128]);
}

#[test]
fn fake_quantization_gives_the_real_librarys_codes() {
    let codes = |values: &[f32], min, max| {
        fake_quantization(ndarray::aview1(values), Range::new(min, max).unwrap()).unwrap().to_vec()
    };
    let symmetric = codes(&[-10.0, -5.0, 0.0, 5.0, 10.0, 10.0], -10.0, 10.0);
    assert_eq!(symmetric, [0.0, 63.0, 127.0, 191.0, 254.0, 254.0]);
    let listed_by_its_own_test = [0.0, 63.0, 128.0, 191.0, 255.0, 255.0];
    assert!(symmetric.iter().zip(listed_by_its_own_test).all(|(ours, listed)| (ours - listed).abs() <= 1.0));
    assert_eq!(codes(&[-1.0, -0.5, 0.0, 1.0, 3.0], -1.0, 3.0), [0.0, 31.0, 63.0, 127.0, 254.0]);
    assert_eq!(codes(&[0.0, 1.0, 3.0, 5.0], 1.0, 5.0), [0.0, 1.0, 128.0, 255.0]);
    assert_eq!(codes(&[-5.0, -3.0, -1.0, 0.0], -5.0, -1.0), [0.0, 127.0, 254.0, 255.0]);
}

#[test]
fn fake_quantization_refuses_a_range_without_width() {
    assert!(fake_quantization(array![1.0].view(), Range::new(1.0, 1.0).unwrap()).is_err());
}
