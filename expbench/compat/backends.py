"""What torch imports in the first compilation. A runner imports it once, for all of its ranks."""

import torch._inductor.compile_fx  # noqa: F401
