//! Strided copies: the one loop behind transposing, slicing and broadcasting.

use bytemuck::Pod;

/// An order in which to visit the elements of some storage.
#[derive(Debug, Clone)]
pub struct Walk {
    start: usize,
    /// Sizes and strides, outermost first. Never empty, and merged wherever they can be.
    axes: Vec<(usize, isize)>,
}

impl Walk {
    pub fn new(start: usize, sizes: &[usize], strides: &[isize]) -> Self {
        let mut axes: Vec<(usize, isize)> = Vec::with_capacity(sizes.len());
        for (&size, &stride) in sizes.iter().zip(strides).filter(|&(&size, _)| size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { start, axes }
    }

    /// Whether this reads from the first element on, without gaps.
    pub fn is_plain(&self) -> bool {
        self.start == 0 && matches!(self.axes[..], [(_, 1)])
    }

    /// Whether the same elements come again after every `length`.
    pub fn repeats_after(&self, length: usize) -> bool {
        matches!(self.axes[..], [(_, 0), (size, _)] if length.is_multiple_of(size))
    }

    /// Copies elements of `width` bytes, which need no alignment.
    pub fn copy_bytes(&self, source: &[u8], width: usize, out: &mut [u8]) {
        fn copy<T: Pod>(walk: &Walk, source: &[u8], out: &mut [u8]) {
            walk.copy::<T>(bytemuck::cast_slice(source), 0, bytemuck::cast_slice_mut(out));
        }
        match width {
            1 => copy::<u8>(self, source, out),
            2 => copy::<[u8; 2]>(self, source, out),
            4 => copy::<[u8; 4]>(self, source, out),
            _ => copy::<[u8; 8]>(self, source, out),
        }
    }

    /// Fills `out` with the elements that the walk visits after skipping `skip`.
    pub fn copy<T: Copy>(&self, source: &[T], skip: usize, out: &mut [T]) {
        if !out.is_empty() {
            copy_axes(&self.axes, source, self.start as isize, skip, out);
        }
    }
}

fn copy_axes<T: Copy>(axes: &[(usize, isize)], source: &[T], start: isize, skip: usize, mut out: &mut [T]) {
    let (stride, inner_axes) = (axes[0].1, &axes[1..]);
    if inner_axes.is_empty() {
        return copy_line(source, start + skip as isize * stride, stride, out);
    }
    let inner: usize = inner_axes.iter().map(|axis| axis.0).product();
    let (mut start, mut skip) = (start + (skip / inner) as isize * stride, skip % inner);
    if let &[(_, step @ 2..)] = inner_axes
        && (stride, skip) == (1, 0)
        && out.len().is_multiple_of(inner)
    {
        return transpose(&source[start as usize..], step as usize, inner, out);
    }
    while !out.is_empty() {
        let (now, later) = out.split_at_mut((inner - skip).min(out.len()));
        match inner_axes {
            &[(_, step)] => copy_line(source, start + skip as isize * step, step, now),
            _ => copy_axes(inner_axes, source, start, skip, now),
        }
        (start, skip, out) = (start + stride, 0, later);
    }
}

#[inline(always)]
fn copy_line<T: Copy>(source: &[T], start: isize, stride: isize, out: &mut [T]) {
    match stride {
        0 => out.fill(source[start as usize]),
        1 => out.copy_from_slice(&source[start as usize..][..out.len()]),
        _ => (0..).zip(out).for_each(|(index, element)| *element = source[(start + index * stride) as usize]),
    }
}

/// Row `r` of `out`, `width` long, takes `source[r]`, `source[r + step]` and so on.
fn transpose<T: Copy>(source: &[T], step: usize, width: usize, out: &mut [T]) {
    /// The side of a tile. Its lines fit in the L1 cache even if they all map to one set.
    const SIDE: usize = 8;
    let height = out.len() / width;
    if width < SIDE {
        for column in 0..width {
            let line = &source[column * step..][..height];
            out.chunks_exact_mut(width).zip(line).for_each(|(row, &element)| row[column] = element);
        }
        return;
    }
    for (band, rows) in out.chunks_mut(8 * SIDE * width).enumerate() {
        let height = rows.len() / width;
        for left in super::covering(width, SIDE) {
            let lines: [&[T]; SIDE] =
                std::array::from_fn(|column| &source[(left + column) * step + band * 8 * SIDE..][..height]);
            for (index, row) in (0..height).zip(rows.chunks_exact_mut(width)) {
                row[left..left + SIDE].iter_mut().zip(lines).for_each(|(element, line)| *element = line[index]);
            }
        }
    }
}
