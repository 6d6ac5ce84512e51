"""The exceptions. Each one's text is the diagnostic that the command would print."""


class Error(Exception):
    """Anything that quantline refuses or cannot do."""

    __module__ = "quantline"


class NetworkError(Error):
    """The network is missing or damaged, or holds something that cannot be quantized or executed."""

    __module__ = "quantline"


class SettingsError(Error, ValueError):
    """A setting is wrong, or does not fit the network or the target."""

    __module__ = "quantline"


class SamplesError(Error, ValueError):
    """Samples are missing or do not fit the network, or it fails on one."""

    __module__ = "quantline"


class AccuracyError(Error):
    """The result is under the accuracy floor or a limit, or nothing could be quantized."""

    __module__ = "quantline"


class CheckError(Error):
    """The snapshot would change, or the pipeline's files do not belong together."""

    __module__ = "quantline"


class FileError(Error, OSError):
    """A file could not be read or written."""

    __module__ = "quantline"
