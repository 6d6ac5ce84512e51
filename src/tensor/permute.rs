//! Reorders axes. Weights nearly always need just two runs of axes swapped, so that case is tiled.

use ndarray::ArrayViewD;

const TILE: usize = 32;

pub fn permute<T: bytemuck::Pod>(values: &[T], shape: &[usize], axes: &[usize]) -> Vec<T> {
    let kept = axes.iter().enumerate().take_while(|(position, axis)| position == *axis).count();
    let split = axes.get(kept).copied().unwrap_or(kept);
    if values.is_empty() || !axes[kept..].iter().copied().eq((split..axes.len()).chain(kept..split)) {
        let array = ArrayViewD::from_shape(shape, values).expect("values fill their shape");
        return array.permuted_axes(axes).as_standard_layout().into_owned().into_raw_vec_and_offset().0;
    }
    let (rows, columns): (usize, usize) = (shape[kept..split].iter().product(), shape[split..].iter().product());
    let mut turned = bytemuck::zeroed_vec(values.len());
    for (from, to) in values.chunks_exact(rows * columns).zip(turned.chunks_exact_mut(rows * columns)) {
        for (first_column, to) in (0..).step_by(TILE).zip(to.chunks_mut(TILE * rows)) {
            for (first_row, from) in (0..).step_by(TILE).zip(from.chunks(TILE * columns)) {
                for (column, to) in (first_column..).zip(to.chunks_exact_mut(rows)) {
                    to[first_row..]
                        .iter_mut()
                        .zip(from.chunks_exact(columns))
                        .for_each(|(to, from)| *to = from[column]);
                }
            }
        }
    }
    turned
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn every_permutation_matches_ndarray() {
        let shape = [2, 35, 3, 33];
        let values: Vec<u32> = (0..2 * 35 * 3 * 33).collect();
        for axes in (0..4).permutations(4) {
            let expected = ArrayViewD::from_shape(&shape[..], &values).unwrap().permuted_axes(&axes[..]);
            assert!(permute(&values, &shape, &axes).iter().eq(expected.iter()), "{axes:?}");
        }
    }
}
