//! Pipeline files and sample sources.
