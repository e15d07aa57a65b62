"""Adding up blocks by line of code, and finding the lines whose memory grows."""

from collections import Counter, defaultdict

import numpy as np

from expbench.diagnose.memory.history import History, Integers
from expbench.diagnose.memory.stacks import Frame, Stack
from expbench.results.memory import CATEGORIES, Growth, Site

MAX_SITES = 100
_MIN_BOUNDARIES = 3


class Sites:
    def __init__(self, history: History, categories: Integers) -> None:
        self._history, self._categories = history, categories
        # If all the code is installed, as that of `python -m package` is, its lines have to do.
        self._has_users_code = any(stack.site for stack in history.stacks)

    def frame_of(self, stack: Stack) -> Frame | None:
        return stack.site if self._has_users_code else stack.library

    def library_frame_of(self, stack: Stack) -> Frame | None:
        return stack.library if self._has_users_code else None

    def of_blocks(self, weights: Integers, in_libraries: bool = False) -> list[Site]:
        """Each block counts `weights` times. The largest site is first."""
        history, names = self._history, list(CATEGORIES)
        chosen = np.flatnonzero(weights)
        keys = history.stack[chosen] * len(names) + self._categories[chosen]
        keys, groups = np.unique(keys, return_inverse=True)
        sizes, counts = np.zeros((2, len(keys)), dtype=np.int64)
        np.add.at(sizes, groups, history.size[chosen] * weights[chosen])
        np.add.at(counts, groups, weights[chosen])

        sites: dict[tuple[str, int], Site] = {}
        by_category = defaultdict[tuple[str, int], Counter[str]](Counter)
        frame_of = self.library_frame_of if in_libraries else self.frame_of
        for key, size, count in zip(keys.tolist(), sizes.tolist(), counts.tolist(), strict=True):
            if frame := frame_of(history.stacks[key // len(names)]):
                place = frame.file, frame.line
                site = sites.setdefault(place, Site(*place, 0, frame.function))
                site.bytes += size
                site.blocks += count
                by_category[place][names[key % len(names)]] += size
        for place, site in sites.items():
            site.category = by_category[place].most_common(1)[0][0]
        return sorted(sites.values(), key=lambda site: (-site.bytes, site.file, site.line))

    def growth(self, boundaries: list[int]) -> Growth | None:
        if len(boundaries) < _MIN_BOUNDARIES:
            return None
        history, steps = self._history, len(boundaries) - 1
        changes = np.diff(history.allocated[boundaries])
        first, last = history.held_at(boundaries[0]), history.held_at(boundaries[-1])
        grown = self.of_blocks(last.astype(np.int64) - first)
        for site in grown:
            site.bytes //= steps
        is_steady = bool(changes.sum() > 0 and (changes > 0).sum() > max(1, 0.75 * steps))
        top_sites = [site for site in grown if site.bytes > 0][:MAX_SITES]
        return Growth(steps, float(changes.mean()), is_steady, top_sites)
