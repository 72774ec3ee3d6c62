"""Scene cuts between keyframes. The render loop and both adjacent intervals need each result, so it is cached."""

from framer.interpolators.interface import KeyframeLoader
from framer.interpolators.pair_cache import PairCache
from framer.ops.arrays import to_rgb8
from framer.perception.scene_cuts import is_scene_cut

_cut_cache = PairCache[bool]()


def is_cut_between(start: KeyframeLoader, end: KeyframeLoader) -> bool:
    return _cut_cache.get(start, end, lambda *_: is_scene_cut(to_rgb8(start()), to_rgb8(end())))
