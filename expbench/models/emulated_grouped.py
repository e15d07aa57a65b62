"""torch's grouped matmul for tensors that hold no data, in any dtype."""

from typing import Any

from torch.overrides import TorchFunctionMode

from expbench.models.grouped import looped_grouped_mm


class AnyGroupedMatmul(TorchFunctionMode):
    """Emulates torch._grouped_mm, whose meta kernel accepts only bf16."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_grouped_mm = getattr(func, "__name__", "") == "_grouped_mm"
        if is_grouped_mm and (args[0].ndim, args[1].ndim) == (2, 3):
            return looped_grouped_mm(args[0], args[1], kwargs["offs"])
        return func(*args, **kwargs)
