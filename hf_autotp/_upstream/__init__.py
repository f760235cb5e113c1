"""The one place that touches other libraries' private functions and variables. Importing it checks the contract.

Private methods are overridden where their class is subclassed.
"""

from hf_autotp._contract import check

check()

from hf_autotp._upstream.engine import *  # noqa: E402, F403
from hf_autotp._upstream.huggingface import *  # noqa: E402, F403
from hf_autotp._upstream.pytorch import *  # noqa: E402, F403
from hf_autotp._upstream.releases import *  # noqa: E402, F403
