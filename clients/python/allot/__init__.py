"""A client for allot, the GPU and CPU job scheduler."""

from ._client import Client, Job
from ._master import Master
from ._terminal import Terminal
from ._transport import Error, Unavailable

__all__ = ["Client", "Error", "Job", "Master", "Terminal", "Unavailable"]
