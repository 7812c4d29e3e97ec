"""Tokenlane's public API: all that a policy plugin needs, and the built-in policies.

Of these types' members, only those that docs/plugins.md lists are kept from release to release.
"""

from policies import api, builtin
from policies.api import *  # noqa: F403
from policies.builtin import *  # noqa: F403

__all__: list[str] = []
__all__ += api.__all__
__all__ += builtin.__all__
