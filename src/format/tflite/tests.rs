//! Tests of reading, writing and translation.
