"""Resources, plans and leases. These names serve the rest of devres; users need none of them."""

from devres.core.eviction import is_out_of_memory, retry_if_out_of_memory
from devres.core.views import frozen_inputs, standing_in, state_tensors, view_of

__all__ = [
    "frozen_inputs",
    "is_out_of_memory",
    "retry_if_out_of_memory",
    "standing_in",
    "state_tensors",
    "view_of",
]
