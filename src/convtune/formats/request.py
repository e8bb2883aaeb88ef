"""What the user tells a reader: the sizes that a file leaves open, and where remarks go."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from convtune.core.errors import ConvtuneWarning, InvalidWorkload


def _warn(remark: str) -> None:
    warnings.warn(remark, ConvtuneWarning, stacklevel=2)


@dataclass(frozen=True, slots=True)
class Request:
    """`dims` holds dynamic sizes by name. `remark` hears of all that is left out or changed."""

    batch: int | None = None
    image_size: tuple[int, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    remark: Callable[[str], None] = _warn

    def image(self, rank: int, source: str) -> tuple[int, ...]:
        if len(self.image_size) not in (1, rank):
            raise InvalidWorkload(
                f"{source}: --image-size needs one number, or one per spatial axis: "
                f"the input has {rank}, got {len(self.image_size)}"
            )
        return self.image_size * (rank // len(self.image_size))

    def report_unused_dims(self, names: Collection[str], source: str) -> None:
        if unknown := [name for name in self.dims if name not in names]:
            self.remark(
                f"{source}: --dim {unknown[0]} is not used; "
                f"the dynamic sizes are: {', '.join(names) or 'none'}"
            )

    def bind(self, inputs: Iterable[Sequence[int | str]], source: str) -> dict[str, int]:
        """Values for the named axes of a model's inputs, as far as the request gives them."""
        shapes = [shape for shape in inputs if shape]
        names = dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str))
        self.report_unused_dims(names, source)
        values: dict[str, int] = {}
        has_image = False
        for shape in shapes:
            if self.batch and isinstance(shape[0], str):
                values[shape[0]] = self.batch
            # Channels are rarely dynamic, so this finds the image in either layout.
            axes = [size for size in shape[1:] if isinstance(size, str)]
            if self.image_size and axes and len(shape) > 2:
                values.update(zip(axes, self.image(len(axes), source), strict=True))
                has_image = True
        if self.image_size and not has_image:
            self.remark(f"{source}: --image-size is not used, as the image's size is fixed")
        return values | {name: size for name, size in self.dims.items() if name in names}
