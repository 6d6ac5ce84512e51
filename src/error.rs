//! The one error type: a message, a way forward, and the place at fault.

use std::fmt::{self, Display};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use miette::{Diagnostic, LabeledSpan, NamedSource, SourceCode};

/// The result of anything in quantline that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why work could not be done. As a [`miette::Diagnostic`] it shows the place and the remedy.
#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

/// What an [`Error`] is about, for a program that handles some and reports the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written. The error's source is the [`std::io::Error`].
    Io,
    /// The network is damaged, or holds something that cannot be quantized or executed.
    Network,
    /// A setting is wrong, or does not fit the network or the target.
    Settings,
    /// Samples are missing or do not fit the network, or it fails on one.
    Samples,
    /// The result is under the accuracy floor or a limit, or nothing could be quantized.
    Accuracy,
    /// [`Progress::is_cancelled`](crate::Progress::is_cancelled) stopped the work.
    Cancelled,
    /// Anything else.
    Other,
}

#[derive(Debug, Clone)]
struct Details {
    kind: Option<ErrorKind>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    message: String,
    help: Option<String>,
    key: Option<String>,
    place: Option<(NamedSource<String>, LabeledSpan)>,
}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(Box::new(Details {
            kind: None,
            source: None,
            message: message.to_string(),
            help: None,
            key: None,
            place: None,
        }))
    }

    /// An error that says what another library's does, and has it as its source.
    pub(crate) fn caused_by(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let cause = cause.into();
        let mut error = Self::new(&cause);
        error.0.kind = cause.is::<std::io::Error>().then_some(ErrorKind::Io);
        error.0.source = Some(cause.into());
        error
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind.unwrap_or(ErrorKind::Other)
    }

    /// The first kind stands, since the code nearest to a fault knows it best.
    pub(crate) fn of_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind.get_or_insert(kind);
        self
    }

    /// Says what to write or do instead.
    pub(crate) fn with_help(mut self, help: impl Display) -> Self {
        self.0.help = Some(help.to_string());
        self
    }

    /// Blames a setting by its dotted path, such as `override.1.nodes`. The first blame stands.
    pub(crate) fn at_key(mut self, key: impl Display) -> Self {
        let kind = match self.0.key.get_or_insert_with(|| key.to_string()).split('.').next() {
            Some("network") => ErrorKind::Network,
            Some("calibration" | "evaluation") => ErrorKind::Samples,
            _ => ErrorKind::Settings,
        };
        self.of_kind(kind)
    }

    /// Points at bytes of a text file.
    pub(crate) fn at_span(mut self, file: &str, text: &str, span: Range<usize>, label: &str) -> Self {
        let label = LabeledSpan::at(span, label);
        self.0.place = Some((NamedSource::new(file, text.to_owned()), label));
        self
    }

    /// Puts the larger thing that failed in front of the message.
    pub(crate) fn within(mut self, whole: impl Display) -> Self {
        self.0.message = format!("{whole}: {}", self.0.message);
        self
    }

    /// The blamed setting, while the error has no place in a file yet.
    pub(crate) fn unplaced_key(&self) -> Option<&str> {
        self.0.key.as_deref().filter(|_| self.0.place.is_none())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl Diagnostic for Error {
    fn help(&self) -> Option<Box<dyn Display + '_>> {
        self.0.help.as_ref().map(|help| Box::new(help) as _)
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.0.place.as_ref().map(|(source, _)| source as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        self.0.place.as_ref().map(|(_, label)| Box::new(std::iter::once(label.clone())) as _)
    }
}

/// Names the file in another library's error.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::caused_by(cause).within(path.display()))
    }
}

/// Returns early with a formatted [`Error`].
macro_rules! bail {
    ($($argument:tt)*) => { return Err($crate::error::Error::new(format!($($argument)*))) };
}
pub(crate) use bail;

/// Up to `count` of `known`, the most like `written` first, quoted and joined for a message.
pub(crate) fn nearest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>, count: usize) -> String {
    let written = written.to_lowercase();
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&written, &name.to_lowercase());
    let mut ranked: Vec<_> = known.into_iter().map(|name| (likeness(name), name)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    ranked.dedup();
    let quoted: Vec<_> = ranked.iter().take(count).map(|(_, name)| format!("`{name}`")).collect();
    quoted.join(", ")
}
