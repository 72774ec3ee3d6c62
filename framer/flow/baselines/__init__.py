"""Reimplementations of published interpolation networks, which load their authors' released checkpoints."""

from framer.flow.baselines.amt import Amt
from framer.flow.baselines.base import BaselineNetwork
from framer.flow.baselines.ema_vfi import EmaVfi
from framer.flow.baselines.film import Film
from framer.flow.baselines.ifrnet import IfrNet
from framer.flow.baselines.rife import Rife
from framer.flow.baselines.rife4 import Rife4
from framer.flow.baselines.rife_hd import RifeHd

BASELINE_NETWORKS: dict[str, type[BaselineNetwork]] = {
    "rife": Rife,
    "rife-4.26": Rife4,
    "rife-hdv3": RifeHd,
    "ifrnet": IfrNet,
    "amt-s": Amt,
    "ema-vfi": EmaVfi,
    "film": Film,
}
